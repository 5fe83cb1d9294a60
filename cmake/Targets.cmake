# How libraries, programs and tests are declared.

# muster_view(OUT NAME folders...): sets OUT to an include directory that shows only these folders
# of src. A subfolder with a CMakeLists.txt is a layer of its own, and is left out.
function(muster_view out name)
  set(view "${PROJECT_BINARY_DIR}/layers/${name}")
  file(REMOVE_RECURSE "${view}")
  foreach(folder IN LISTS ARGN)
    get_filename_component(folder "${folder}" ABSOLUTE)
    file(GLOB shown "${folder}/*/CMakeLists.txt")
    if(shown)
      file(GLOB shown CONFIGURE_DEPENDS "${folder}/*")
    else()
      set(shown "${folder}")
    endif()
    foreach(path IN LISTS shown)
      if(path STREQUAL folder OR NOT EXISTS "${path}/CMakeLists.txt")
        file(RELATIVE_PATH link "${PROJECT_SOURCE_DIR}/src" "${path}")
        cmake_path(GET link PARENT_PATH parent)
        file(MAKE_DIRECTORY "${view}/${parent}")
        file(CREATE_LINK "${path}" "${view}/${link}" SYMBOLIC)
      endif()
    endforeach()
  endforeach()
  set(${out} "${view}" PARENT_SCOPE)
endfunction()

# muster_library(NAME SOURCES ... [WITH folders...] [USES layers...]
#                [PUBLIC libs...] [PRIVATE libs...])
#
# Declares muster_NAME for this folder of src, and those WITH it. Its headers are included by their
# path below src, and are visible only to targets that use it, so an include that breaks the
# layering does not compile.
function(muster_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;WITH;USES;PUBLIC;PRIVATE")
  muster_view(view ${name} . ${arg_WITH})

  foreach(layer IN LISTS arg_USES)
    if(NOT TARGET muster_${layer})
      message(FATAL_ERROR "The layer ${name} may not use ${layer}, which comes after it")
    endif()
    list(APPEND arg_PUBLIC muster_${layer})
  endforeach()

  add_library(muster_${name} STATIC ${arg_SOURCES})
  target_include_directories(muster_${name} PUBLIC "${view}" "${PROJECT_SOURCE_DIR}/include")
  target_link_libraries(muster_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# muster_messages(OUT names...): sets OUT to the sources made from proto/NAME.proto. Only messages
# are generated, as the services carry bytes.
function(muster_messages out)
  set(generated "${PROJECT_BINARY_DIR}/generated")
  file(MAKE_DIRECTORY "${generated}")
  foreach(name IN LISTS ARGN)
    set(proto "${PROJECT_SOURCE_DIR}/proto/${name}.proto")
    add_custom_command(
      OUTPUT ${generated}/${name}.pb.cc ${generated}/${name}.pb.h
      COMMAND protobuf::protoc --proto_path=${PROJECT_SOURCE_DIR}/proto --cpp_out=${generated} ${proto}
      DEPENDS ${proto}
      VERBATIM)
    list(APPEND sources ${generated}/${name}.pb.cc)
  endforeach()
  set(${out} ${sources} PARENT_SCOPE)
endfunction()

# muster_export_only(TARGET PATTERNS): hides every other symbol. Those of gRPC would otherwise merge
# with another copy's, such as jaxlib's, and crash the process.
function(muster_export_only target patterns)
  set(script "${CMAKE_CURRENT_BINARY_DIR}/${target}.exports")
  file(CONFIGURE OUTPUT "${script}" CONTENT "{ global: ${patterns}; local: *; };\n")
  target_link_options(${target} PRIVATE "LINKER:--version-script=${script}")
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS "${script}")
endfunction()

# muster_program(TARGET OUTPUT_NAME): puts a program that users run in build/bin.
function(muster_program target output_name)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${output_name} RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
endfunction()

# muster_folder_label(OUT): the label that all tests of this folder have, such as tests/worker.
function(muster_folder_label out)
  file(RELATIVE_PATH folder "${PROJECT_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}")
  set(${out} ${folder} PARENT_SCOPE)
endfunction()

# muster_test(NAME SOURCES ... [LINKS libs...] [NEEDS targets...] [LABEL label])
#
# A GoogleTest program whose cases CTest runs one by one. NEEDS are programs that it starts; each
# one's path is in the macro <TARGET>_PATH, relative to the build folder, where tests run.
# `make check` runs the label `logic`. `make test-full` runs `core`, the default, under both
# sanitizers, and `logic` under AddressSanitizer. The target LABEL_tests builds a label's programs.
function(muster_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LABEL" "SOURCES;LINKS;NEEDS")
  if(NOT arg_LABEL)
    set(arg_LABEL core)
  endif()
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LINKS} muster_test_support GTest::gmock_main)
  if(NOT TARGET ${arg_LABEL}_tests)
    add_custom_target(${arg_LABEL}_tests)
  endif()
  add_dependencies(${arg_LABEL}_tests ${name})
  foreach(program IN LISTS arg_NEEDS)
    string(TOUPPER ${program} macro)
    add_dependencies(${name} ${program})
    target_compile_definitions(${name} PRIVATE
      ${macro}_PATH="./$<PATH:RELATIVE_PATH,$<TARGET_FILE:${program}>,${PROJECT_BINARY_DIR}>")
  endforeach()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    WORKING_DIRECTORY "${PROJECT_BINARY_DIR}" PROPERTIES TIMEOUT 600)
  # gtest_discover_tests cannot pass on a list, so the labels are given once it has run.
  muster_folder_label(folder)
  set(script "${CMAKE_CURRENT_BINARY_DIR}/${name}_labels.cmake")
  file(CONFIGURE OUTPUT "${script}" @ONLY CONTENT [[
if(@name@_TESTS)
  set_tests_properties(${@name@_TESTS} PROPERTIES LABELS "@arg_LABEL@;@folder@")
endif()
]])
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES "${script}")
endfunction()

# muster_pytest(PATTERN): each of this folder's files that matches is a test, if Python is built.
function(muster_pytest pattern)
  if(NOT MUSTER_BUILD_PYTHON)
    return()
  endif()
  muster_folder_label(folder)
  file(GLOB files CONFIGURE_DEPENDS ${pattern})
  foreach(file IN LISTS files)
    file(RELATIVE_PATH name "${PROJECT_SOURCE_DIR}/tests" "${file}")
    add_test(NAME ${name} COMMAND "${Python_EXECUTABLE}" -m pytest --quiet "${file}")
    # These are the longest tests. Their cost starts them first, so that no core idles at the end.
    set_tests_properties(${name} PROPERTIES TIMEOUT 600 LABELS "python;${folder}" COST 30
      ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;BUILD_FOLDER=${PROJECT_BINARY_DIR}")
  endforeach()
endfunction()
