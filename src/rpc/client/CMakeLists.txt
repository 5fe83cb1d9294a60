muster_library(client
  SOURCES coordination_client.cc dial.cc first_shard_lookup.cc leader_watch.cc member_session.cc
          pending_calls.cc probe.cc reconnector.cc store.cc store_link.cc stream_link.cc
          xla_runtime.cc
  USES codec quorum stream)
