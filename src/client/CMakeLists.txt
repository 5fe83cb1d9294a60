muster_library(client
  SOURCES call_ledger.cc client_stream.cc coordination_channel.cc coordination_client.cc
          coordinator_link.cc dial.cc leader_search.cc leader_watch.cc member_session.cc
          node_link.cc probe.cc store.cc stream_link.cc xla_runtime.cc
  USES net quorum wire)
