muster_test(checkpoint_test SOURCES folder_test.cc LINKS muster_checkpoint)
