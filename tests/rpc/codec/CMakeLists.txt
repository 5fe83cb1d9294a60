muster_test(codec_test SOURCES codec_test.cc LINKS muster_codec)
