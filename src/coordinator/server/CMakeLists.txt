muster_library(server
  SOURCES coordination_service.cc coordinator_daemon.cc coordinator_server.cc native_methods.cc
          free_ports.cc health_service.cc port.cc protocol_mux.cc session_method.cc
          store_session.cc torchft_servers.cc xla_runtime_method.cc
          ../http/access.cc ../http/coordinator_pages.cc ../http/http.cc ../http/http_server.cc
          ../http/lighthouse_pages.cc
  WITH ../http
  USES core torchft xla
  PRIVATE Boost::headers)

# The dashboard's files become strings of the program.
foreach(kind IN ITEMS html css js)
  set(file "${CMAKE_CURRENT_SOURCE_DIR}/../http/dashboard/dashboard.${kind}")
  file(READ "${file}" ${kind})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
endforeach()
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/dashboard_files.h" @ONLY CONTENT [[
#pragma once
inline constexpr const char* kDashboardHtml = R"file(@html@)file";
inline constexpr const char* kDashboardCss = R"file(@css@)file";
inline constexpr const char* kDashboardJs = R"file(@js@)file";
]])
