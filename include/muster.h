// Muster's C interface, for C99 and later. Link with `pkg-config --cflags --libs muster`.
//
// Errors. A call that can fail returns a muster_code. After one that is not MUSTER_OK,
//   muster_error_message() says why, and an object that the call was to make is NULL.
// Ownership. What a call stores in a `muster_x** out` is the caller's, to be given to
//   muster_x_free(), which also takes NULL. Objects may be freed in any order, but not during a
//   call on them. Muster copies strings and bytes; it keeps only a replica's buffers, and the
//   arrays of a muster_work.
// Options. Fill a struct with its muster_x_options_init(&options, sizeof options), and then change
//   what you need. A struct of another size than the library's is refused, so build against the
//   header of the release that you load.
// Durations are seconds. INFINITY means no limit.
// Threads. Jobs, services, clients, stores and work may be shared by threads. The other objects
//   take one call at a time.
// A forked child cannot use its parent's objects, and freeing them there does nothing.
//
// The calls mean what the C++ ones of the same names do, in the headers of muster/.
#ifndef MUSTER_H
#define MUSTER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors, and what the whole process shares

// Up to 16, the numbers are gRPC's.
typedef enum muster_code {
  MUSTER_OK = 0,
  MUSTER_CANCELLED = 1,
  MUSTER_UNKNOWN = 2,
  MUSTER_INVALID_ARGUMENT = 3,
  MUSTER_DEADLINE_EXCEEDED = 4,
  MUSTER_NOT_FOUND = 5,
  MUSTER_ALREADY_EXISTS = 6,
  MUSTER_PERMISSION_DENIED = 7,
  MUSTER_RESOURCE_EXHAUSTED = 8,
  MUSTER_FAILED_PRECONDITION = 9,
  MUSTER_ABORTED = 10,
  MUSTER_OUT_OF_RANGE = 11,
  MUSTER_UNIMPLEMENTED = 12,
  MUSTER_INTERNAL = 13,
  MUSTER_UNAVAILABLE = 14,
  MUSTER_DATA_LOSS = 15,
  MUSTER_UNAUTHENTICATED = 16,
  MUSTER_JOB_FINISHED = 100,  // The job ended without this replica: exit with status 0.
  MUSTER_INTERRUPTED = 101,
  MUSTER_LEFT = 102,  // The replica has left the job, as it was asked to.
} muster_code;

const char* muster_version(void);

// Of this thread's last call that failed. The text is valid until its next one.
const char* muster_error_message(void);
int32_t muster_error_rank(void);  // The rank that a collective blames, or -1.

// A call that waits asks `interrupted` every 50 ms, on its own thread, and ends with
// MUSTER_INTERRUPTED once the answer is not zero. NULL turns that off.
void muster_set_interrupt_check(int (*interrupted)(void));

// Takes the log from stderr, until it is given NULL. Levels go from 0 (debug) to 3 (error). It is
// called on any thread, and must not call Muster.
void muster_set_log_sink(void (*sink)(int level, const char* line));

// A list of byte strings: the result of every call that gives data of unknown size.
typedef struct muster_list muster_list;
size_t muster_list_count(const muster_list* list);
// Valid as long as the list, and followed by a zero byte. NULL past the end. `size` may be NULL.
const char* muster_list_item(const muster_list* list, size_t index, size_t* size);
void muster_list_free(muster_list* list);

// ---- The store

typedef struct muster_store muster_store;

typedef struct muster_entry {
  const char* key;
  const void* value;
  size_t size;
} muster_entry;

muster_code muster_store_set(const muster_store* store, const char* key, const void* value,
                             size_t size, int overwrite);
muster_code muster_store_set_many(const muster_store* store, const muster_entry* entries,
                                  size_t count, int overwrite);
// These wait for the keys, and give one item for each.
muster_code muster_store_get(const muster_store* store, const char* key, double timeout,
                             muster_list** out);
muster_code muster_store_get_many(const muster_store* store, const char* const* keys, size_t count,
                                  double timeout, muster_list** out);
// Gives one item, or none.
muster_code muster_store_try_get(const muster_store* store, const char* key, muster_list** out);
// Gives a key, its value, the next key, and so on.
muster_code muster_store_list(const muster_store* store, const char* directory, muster_list** out);
muster_code muster_store_delete(const muster_store* store, const char* key);
muster_code muster_store_add(const muster_store* store, const char* key, int64_t amount,
                             int64_t* sum);
// An `expected` of NULL means a missing key. Gives the value that the key has now, if any.
muster_code muster_store_compare_and_set(const muster_store* store, const char* key,
                                         const void* expected, size_t expected_size,
                                         const void* desired, size_t desired_size, int* done,
                                         muster_list** out);
muster_code muster_store_with_prefix(const muster_store* store, const char* prefix,
                                     muster_store** out);
void muster_store_free(muster_store* store);

// ---- The coordination service and its client

typedef struct muster_service muster_service;
typedef struct muster_client muster_client;

typedef struct muster_node {
  int64_t id;
  uint64_t incarnation;
} muster_node;

typedef struct muster_service_options {
  size_t struct_size;
  const char* bind_address;
  const char* token;
  const char* allow;  // Ranges, with commas between them.
  int32_t node_count;
  int32_t recoverable;
  double heartbeat_timeout;  // Zero: 5 s, and 100 s for XLA's clients.
  double registration_timeout;
  double shutdown_timeout;
} muster_service_options;

void muster_service_options_init(muster_service_options* options, size_t size);
muster_code muster_service_start(const muster_service_options* options, muster_service** out);
const char* muster_service_address(const muster_service* service);  // Valid as long as the service.
void muster_service_free(muster_service* service);                  // Shuts it down.

typedef struct muster_client_options {
  size_t struct_size;
  const char* address;
  const char* token;
  int32_t node_id;
  int32_t node_count;  // Zero: not checked.
  double rpc_timeout;
  double init_timeout;
  double shutdown_timeout;
  double heartbeat_timeout;
  double heartbeat_interval;  // If not zero, this times the next replaces `heartbeat_timeout`.
  int32_t max_missed_heartbeats;
  int32_t compression;
  int32_t shutdown_on_destruction;
  int32_t poll_for_errors;
  // Called once, on a thread of the client's. It may call the client, but not free it.
  void (*on_failure)(void* context, muster_code code, const char* message);
  void* on_failure_context;
} muster_client_options;

void muster_client_options_init(muster_client_options* options, size_t size);
muster_code muster_client_create(const muster_client_options* options, muster_client** out);
muster_code muster_client_connect(muster_client* client);
muster_code muster_client_shutdown(muster_client* client);
muster_code muster_client_health(const muster_client* client);
muster_code muster_client_store(const muster_client* client, muster_store** out);
// A `count` of zero means all nodes.
muster_code muster_client_barrier(const muster_client* client, const char* name, double timeout,
                                  const int32_t* nodes, size_t count);
// Each item is a muster_node.
muster_code muster_client_live_nodes(const muster_client* client, double timeout,
                                     const int32_t* nodes, size_t count, muster_list** out);
void muster_client_free(muster_client* client);

// ---- Collectives

typedef struct muster_listener muster_listener;
typedef struct muster_communicator muster_communicator;
typedef struct muster_work muster_work;
typedef struct muster_exact_sum muster_exact_sum;

// Reductions take all but MUSTER_BOOL.
enum muster_type {
  MUSTER_UINT8 = 0,
  MUSTER_FLOAT32 = 1,
  MUSTER_FLOAT64 = 2,
  MUSTER_INT64 = 3,
  MUSTER_FLOAT16 = 4,
  MUSTER_BFLOAT16 = 5,
  MUSTER_INT8 = 6,
  MUSTER_INT32 = 7,
  MUSTER_UINT32 = 8,
  MUSTER_UINT64 = 9,
  MUSTER_INT16 = 10,
  MUSTER_UINT16 = 11,
  MUSTER_BOOL = 12,
};
enum muster_op {
  MUSTER_SUM = 0,
  MUSTER_MAX = 1,
  MUSTER_MIN = 2,
  MUSTER_PRODUCT = 3,
  MUSTER_AVERAGE = 4,
};
enum muster_allreduce_flag { MUSTER_FAST_ORDER = 1, MUSTER_QUANTIZED = 2 };
enum muster_transport {
  MUSTER_TRANSPORT_AUTO = 0,
  MUSTER_TRANSPORT_TCP = 1,
  MUSTER_TRANSPORT_SHM = 2
};
enum muster_algorithm {
  MUSTER_ALGORITHM_AUTO = 0,
  MUSTER_ALGORITHM_DIRECT = 1,
  MUSTER_ALGORITHM_STAR = 2,
  MUSTER_ALGORITHM_SCATTER = 3,
  MUSTER_ALGORITHM_RING = 4,
  MUSTER_ALGORITHM_LOG = 5,
  MUSTER_ALGORITHM_LOG_SCATTER = 6,
  MUSTER_ALGORITHM_TREE = 7,
  MUSTER_ALGORITHM_PER_HOST = 8,
  MUSTER_ALGORITHM_HALVING = 9,
};
enum { MUSTER_ALGORITHM_SHARED = 10 };  // Only in records. It cannot be asked for.
enum muster_call_state {
  MUSTER_CALL_RUNNING = 0,
  MUSTER_CALL_COMPLETED = 1,
  MUSTER_CALL_FAILED = 2
};

typedef struct muster_call_record {
  double began;       // Seconds since the Unix epoch.
  int32_t algorithm;  // A muster_algorithm.
  int32_t state;      // A muster_call_state.
  char call[240];     // "allreduce #7 (sum of 1024 f32)".
} muster_call_record;

// `advertised_host` may be NULL, and the ports zero.
muster_code muster_listener_bind(const char* host, uint16_t port, const char* advertised_host,
                                 uint16_t advertised_port, muster_listener** out);
const char* muster_listener_address(const muster_listener* listener);  // Valid as long as it is.
void muster_listener_free(muster_listener* listener);

typedef struct muster_communicator_options {
  size_t struct_size;
  double timeout;
  int32_t transport;  // A muster_transport.
  // The rest is for muster_communicator_connect() alone.
  int32_t rank;
  const char* const* addresses;  // Every rank's muster_listener_address().
  size_t world_size;
  const char* token;
  uint64_t generation;
  int32_t connections;  // For each TCP link's data. Zero: MUSTER_CONNECTIONS if set, else one.
  int32_t algorithm;    // A muster_algorithm.
} muster_communicator_options;

void muster_communicator_options_init(muster_communicator_options* options, size_t size);
// Links up with no coordinator. `listener` may be NULL in a world of one.
muster_code muster_communicator_connect(muster_listener* listener,
                                        const muster_communicator_options* options,
                                        muster_communicator** out);
int32_t muster_communicator_rank(const muster_communicator* communicator);
int32_t muster_communicator_world_size(const muster_communicator* communicator);
// Gives one item for each rank.
muster_code muster_communicator_allgather_bytes(muster_communicator* communicator, const void* data,
                                                size_t size, muster_list** out);
muster_code muster_communicator_barrier(muster_communicator* communicator);
muster_code muster_communicator_split(muster_communicator* communicator, int32_t color, int32_t key,
                                      muster_communicator** out);
muster_code muster_communicator_set_timeout(muster_communicator* communicator, double timeout);
// From any thread: the pending call and all later ones fail.
muster_code muster_communicator_abort(muster_communicator* communicator, const char* reason);
// From any thread. Each item is a muster_call_record, the oldest first.
muster_code muster_communicator_recent_calls(const muster_communicator* communicator,
                                             muster_list** out);
void muster_communicator_free(muster_communicator* communicator);  // Aborts unfinished work.

// The calls on arrays. Counts are of elements, `type` is a muster_type, and `op` a muster_op. A
// call blocks if `work` is NULL. Otherwise it goes on in the background, and uses its arrays until
// the work is done.
muster_code muster_communicator_allreduce(muster_communicator* communicator, void* data,
                                          size_t count, int32_t type, int32_t op);
// `flags` is any of muster_allreduce_flag, joined with |.
muster_code muster_communicator_allreduce_with(muster_communicator* communicator, void* data,
                                               size_t count, int32_t type, int32_t op,
                                               uint32_t flags, muster_work** work);
muster_code muster_communicator_reduce(muster_communicator* communicator, void* data, size_t count,
                                       int32_t type, int32_t op, int32_t root, muster_work** work);
muster_code muster_communicator_reduce_scatter(muster_communicator* communicator, const void* input,
                                               size_t input_count, void* output,
                                               size_t output_count, int32_t type, int32_t op,
                                               muster_work** work);
// The elements that a reduce-scatter of `count` gives to `rank`, with `end` left out.
muster_code muster_chunk_of(size_t count, int32_t ranks, int32_t rank, size_t* begin, size_t* end);
// A list of counts has one for each rank, and is copied. NULL means equal parts.
muster_code muster_communicator_allgather(muster_communicator* communicator, const void* input,
                                          size_t input_count, void* output, size_t output_count,
                                          int32_t type, const size_t* counts, muster_work** work);
muster_code muster_communicator_all_to_all(muster_communicator* communicator, const void* input,
                                           size_t input_count, void* output, size_t output_count,
                                           int32_t type, const size_t* input_counts,
                                           const size_t* output_counts, muster_work** work);
muster_code muster_communicator_broadcast(muster_communicator* communicator, void* data,
                                          size_t count, int32_t type, int32_t root,
                                          muster_work** work);
// Away from the root, a gather's `output` and a scatter's `input` may be NULL.
muster_code muster_communicator_gather(muster_communicator* communicator, const void* input,
                                       size_t input_count, void* output, size_t output_count,
                                       int32_t type, int32_t root, muster_work** work);
muster_code muster_communicator_scatter(muster_communicator* communicator, const void* input,
                                        size_t input_count, void* output, size_t output_count,
                                        int32_t type, int32_t root, muster_work** work);
muster_code muster_communicator_send(muster_communicator* communicator, const void* input,
                                     size_t count, int32_t type, int32_t to, muster_work** work);
muster_code muster_communicator_receive(muster_communicator* communicator, void* output,
                                        size_t count, int32_t type, int32_t from,
                                        muster_work** work);
muster_code muster_communicator_send_receive(muster_communicator* communicator, const void* input,
                                             size_t input_count, int32_t input_type, int32_t to,
                                             void* output, size_t output_count, int32_t output_type,
                                             int32_t from, muster_work** work);

// Zeros that the other ranks of this host can reach, so that an allreduce adds them up where they
// lie. Freeing takes NULL too, and refuses any other pointer that it did not give.
muster_code muster_shared_allocate(size_t bytes, void** out);
muster_code muster_shared_free(void* memory);

int muster_work_done(const muster_work* work);
// The call's result. An interrupt aborts the communicator.
muster_code muster_work_wait(const muster_work* work);
// The same if `done` is not zero. Otherwise the call goes on, also after an interrupt.
muster_code muster_work_wait_for(const muster_work* work, double timeout, int* done);
void muster_work_free(muster_work* work);  // Waits until it is done.

muster_code muster_exact_sum_create(size_t size, int64_t max_terms, int32_t fraction_bits,
                                    muster_exact_sum** out);
muster_code muster_exact_sum_add(muster_exact_sum* sum, const float* values, size_t count,
                                 size_t offset);
muster_code muster_exact_sum_read(const muster_exact_sum* sum, float* values, size_t count,
                                  size_t offset);
muster_code muster_exact_sum_clear(muster_exact_sum* sum);
int64_t* muster_exact_sum_data(muster_exact_sum* sum);  // Its `size` integers, for an allreduce.
void muster_exact_sum_free(muster_exact_sum* sum);

// ---- Launchers and jobs

typedef struct muster_job muster_job;

enum muster_hosting {
  MUSTER_HOSTING_AUTO = 0,
  MUSTER_HOSTING_HOSTED = 1,
  MUSTER_HOSTING_PROVIDED = 2
};

// A string that is NULL, or a number that is -1, is left to the launcher.
typedef struct muster_job_options {
  size_t struct_size;
  const char* coordinator;
  const char* token;
  const char* launcher;  // The one detector to use, or "none".
  const char* bind_address;
  int32_t rank;
  int32_t world_size;
  int32_t local_rank;
  int32_t hosting;  // A muster_hosting.
  double initialization_timeout;
  double shutdown_timeout;
  double heartbeat_timeout;
  int64_t recoverable;
} muster_job_options;

// Set `struct_size` to the struct's size before passing one.
typedef struct muster_placement {
  size_t struct_size;
  int32_t rank;
  int32_t world_size;
  int32_t local_rank;
  int32_t hosts_coordinator;
  char launcher[32];
  char coordinator[320];  // "host:port", or empty.
} muster_placement;

void muster_job_options_init(muster_job_options* options, size_t size);

// The names of the launchers whose variables are set, the innermost first.
muster_code muster_matching_launchers(muster_list** out);
// What muster_job_initialize() would find. It opens no socket. For both, `options` may be NULL.
muster_code muster_detect(const muster_job_options* options, muster_placement* placement);

muster_code muster_job_initialize(const muster_job_options* options, muster_job** out);
int muster_job_is_initialized(void);
int32_t muster_job_rank(const muster_job* job);
int32_t muster_job_world_size(const muster_job* job);
muster_code muster_job_placement(const muster_job* job, muster_placement* placement);
muster_code muster_job_health(const muster_job* job);
muster_code muster_job_store(const muster_job* job, muster_store** out);
// As the client's calls of these names.
muster_code muster_job_barrier(const muster_job* job, const char* name, double timeout,
                               const int32_t* ranks, size_t count);
muster_code muster_job_live_nodes(const muster_job* job, double timeout, const int32_t* ranks,
                                  size_t count, muster_list** out);
// `options` may be NULL.
muster_code muster_job_communicator(const muster_job* job,
                                    const muster_communicator_options* options,
                                    muster_communicator** out);
muster_code muster_job_shutdown(muster_job* job);  // Waits for every rank.
muster_code muster_job_abandon(muster_job* job);   // Tells them that this one has failed.
void muster_job_free(muster_job* job);             // Shuts down, unless one of those was called.

// ---- The step loop

typedef struct muster_replica muster_replica;

// A part of the training state. `data` must stay valid until the replica is freed.
typedef struct muster_buffer {
  const char* name;
  void* data;
  size_t count;
  int32_t type;             // A muster_type.
  int32_t changes_in_step;  // Not zero for one of Replica::Options::buffers.
  const int64_t* shape;     // Optional, in row-major order.
  size_t dimensions;
} muster_buffer;

// A string that is NULL, or a number that is -1, is left to the process's job or to the launcher.
typedef struct muster_replica_options {
  size_t struct_size;
  const char* coordinator;
  const char* token;
  const char* bind_address;
  int32_t rank;
  int32_t world_size;
  int32_t transport;  // A muster_transport.
  int32_t hosting;    // A muster_hosting.
  int64_t initial_step;
  int64_t hash_interval;
  double connect_timeout;
  double collective_timeout;
  double quorum_timeout;
  double coordinator_timeout;
  double shutdown_timeout;
  const char* checkpoint_dir;
  int64_t checkpoint_every;
  int32_t checkpoints_kept;
  int32_t ranks_per_replica;
  double leave_timeout;
  int32_t leave_on_sigterm;
  int32_t runtime_handles_sigint;
  double checkpoint_interval;
  int32_t heal_in_background;
  int32_t shares_by_speed;
} muster_replica_options;

void muster_replica_options_init(muster_replica_options* options, size_t size);
// `options` may be NULL.
muster_code muster_replica_create(const muster_buffer* state, size_t count,
                                  const muster_replica_options* options, muster_replica** out);
int32_t muster_replica_rank(const muster_replica* replica);
int32_t muster_replica_world_size(const muster_replica* replica);
int32_t muster_replica_ranks_per_replica(const muster_replica* replica);
// Opens the next attempt, and gives its step's number: -1 once the state is the job's final one.
muster_code muster_replica_next(muster_replica* replica, int64_t total_steps, int64_t* step);

// These are for the open attempt, which must end in one commit, skip or veto.
muster_code muster_step_members(const muster_replica* replica, int32_t* members,
                                int32_t* member_index);
// The members from this position on are hot spares, whose share is empty.
muster_code muster_step_active_members(const muster_replica* replica, int32_t* active_members);
// Whether this process is new, and runs the step beside the members without being one.
muster_code muster_step_learner(const muster_replica* replica, int32_t* learner);
// This member's part of 0 to `count` - 1, with `end` left out.
muster_code muster_step_share(const muster_replica* replica, int64_t count, int64_t* begin,
                              int64_t* end);
// A peer's failure shows in the commit, not here.
muster_code muster_step_allreduce(muster_replica* replica, void* data, size_t count, int32_t type,
                                  int32_t op);
// `flags` is any of muster_allreduce_flag, joined with |.
muster_code muster_step_allreduce_with(muster_replica* replica, void* data, size_t count,
                                       int32_t type, int32_t op, uint32_t flags);
// Apply the update if `committed` is not zero, and otherwise leave the state alone.
muster_code muster_step_commit(muster_replica* replica, int* committed);
muster_code muster_step_skip(muster_replica* replica);
muster_code muster_step_veto(muster_replica* replica, const char* reason);
// Ends the job for every member after this step. It may also come after the commit.
muster_code muster_step_stop(muster_replica* replica);

// For a program that leaves its loop early. If all members do, the job has finished.
muster_code muster_replica_break(muster_replica* replica);
// Leaves a job that goes on. `handed_over` is zero if this state may be the only copy.
muster_code muster_replica_leave(muster_replica* replica, int* handed_over);
// Safe on any thread and in a signal handler. muster_replica_next() then ends with MUSTER_LEFT.
void muster_replica_leave_after_step(muster_replica* replica);
// Drops out after an error. The last holder of an intact state first saves it.
muster_code muster_replica_fail(muster_replica* replica, const char* reason);
// Drops out at once, and gives the state up.
muster_code muster_replica_abandon(muster_replica* replica, const char* reason);
void muster_replica_free(muster_replica* replica);

#ifdef __cplusplus
}
#endif

#endif  // MUSTER_H
