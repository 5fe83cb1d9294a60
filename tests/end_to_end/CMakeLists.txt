muster_pytest(test_*.py)

add_library(no_rename MODULE no_rename.c)
