muster_test(fleet_test SOURCES fleet_machine_test.cc LINKS muster_wire LABEL logic)
