#pragma once

#include <string>

#include "rpc/stream/stream_server.h"

namespace muster {

// The method by which a job's ranks get a place for their XLA clients: a second coordination
// service, on a free port of `host`.
//
// XLA's clients cannot show the token, and each would take the place of its rank's own client. So
// they get ranks and a store apart from the job's, and a node is admitted once a rank has asked
// from it. There is one such service at a time, and a new round replaces it.
StreamMethod XlaRuntimeMethod(std::string host);

}  // namespace muster
