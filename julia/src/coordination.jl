mutable struct ServiceOptions
    struct_size::Csize_t
    bind_address::Cstring
    token::Cstring
    allow::Cstring
    node_count::Int32
    recoverable::Int32
    heartbeat_timeout::Cdouble
    registration_timeout::Cdouble
    shutdown_timeout::Cdouble
    ServiceOptions() = new()
end

"""
    DistributedRuntimeService(bind_address, num_nodes; keywords...)

A coordinator inside this process. Port zero takes a free one, which its `address` shows. The `token`
is by default `MUSTER_TOKEN` or the user's own, and `allow` has the ranges of JAX's clients. A node may be silent for
`heartbeat_timeout_in_seconds`, or for `max_missing_heartbeats` times
`heartbeat_interval_in_seconds`; with neither, for 5 s.
"""
struct DistributedRuntimeService <: Resource
    handle::Handle
    address::String
end

function DistributedRuntimeService(
    bind_address::AbstractString, num_nodes::Integer;
    heartbeat_timeout_in_seconds::Union{Nothing,Real}=nothing,
    heartbeat_interval_in_seconds::Union{Nothing,Real}=nothing,
    max_missing_heartbeats::Integer=10,
    cluster_register_timeout_in_minutes::Real=60,
    shutdown_timeout_in_minutes::Real=5,
    token::AbstractString="",
    allow::AbstractVector{<:AbstractString}=String[],
    recoverable::Bool=false,
)
    handle = with_options(
        ServiceOptions, :muster_service_options_init;
        bind_address, token, recoverable, node_count=num_nodes, allow=join(allow, ","),
        heartbeat_timeout=silence_limit(
            heartbeat_timeout_in_seconds, heartbeat_interval_in_seconds, max_missing_heartbeats
        ),
        registration_timeout=60 * cluster_register_timeout_in_minutes,
        shutdown_timeout=60 * shutdown_timeout_in_minutes,
    ) do options
        Handle(:service) do out
            @checked muster_service_start(options::Ref{ServiceOptions}, out::Ref{Ptr{Cvoid}})
        end
    end
    address = use(handle) do own
        unsafe_string(@direct muster_service_address(own::Ptr{Cvoid})::Cstring)
    end
    return DistributedRuntimeService(handle, address)
end

silence_limit(timeout, interval, beats) = isnothing(interval) ? timeout : interval * beats

describe(service::DistributedRuntimeService) = service.address

"""
    shutdown(service)
    shutdown(client)
    shutdown()

A service closes every connection. A client, or this process's job, waits until all nodes have shut
down, unless the job is recoverable. Safe to repeat.
"""
shutdown(service::DistributedRuntimeService) = close(service)

mutable struct ClientOptions
    struct_size::Csize_t
    address::Cstring
    token::Cstring
    node_id::Int32
    node_count::Int32
    rpc_timeout::Cdouble
    init_timeout::Cdouble
    shutdown_timeout::Cdouble
    heartbeat_timeout::Cdouble
    heartbeat_interval::Cdouble
    max_missed_heartbeats::Int32
    compression::Int32
    shutdown_on_destruction::Int32
    poll_for_errors::Int32
    on_failure::Ptr{Cvoid}
    on_failure_context::Ptr{Cvoid}
    ClientOptions() = new()
end

"A job or a client: what has a store, barriers and liveness."
abstract type Member <: Resource end

"""
    DistributedRuntimeClient(address, process_id; keywords...)

One node's connection to a coordinator, to be opened by [`connect`](@ref). An
`init_timeout_in_seconds` of zero makes one attempt.
"""
struct DistributedRuntimeClient <: Member
    handle::Handle
    process_id::Int
end

function DistributedRuntimeClient(
    address::AbstractString, process_id::Integer;
    rpc_timeout_in_seconds::Real=120,
    init_timeout_in_seconds::Real=300,
    shutdown_timeout_in_minutes::Real=5,
    heartbeat_timeout_in_seconds::Real=100,
    heartbeat_interval_in_seconds::Union{Nothing,Real}=nothing,
    max_missing_heartbeats::Integer=10,
    use_compression::Bool=true,
    shutdown_on_destruction::Bool=true,
    poll_for_errors::Bool=true,
    token::AbstractString="",
)
    handle = with_options(
        ClientOptions, :muster_client_options_init;
        address, token, shutdown_on_destruction, poll_for_errors, node_id=process_id,
        rpc_timeout=rpc_timeout_in_seconds, init_timeout=init_timeout_in_seconds,
        shutdown_timeout=60 * shutdown_timeout_in_minutes,
        heartbeat_timeout=heartbeat_timeout_in_seconds,
        heartbeat_interval=heartbeat_interval_in_seconds,
        max_missed_heartbeats=max_missing_heartbeats, compression=use_compression,
    ) do options
        Handle(:client) do out
            @checked muster_client_create(options::Ref{ClientOptions}, out::Ref{Ptr{Cvoid}})
        end
    end
    return DistributedRuntimeClient(handle, process_id)
end

describe(client::DistributedRuntimeClient) = "process $(client.process_id)"

"Waits until all nodes have connected. A timeout's error lists those that are missing."
function connect(client::DistributedRuntimeClient)
    return use(own -> @checked(muster_client_connect(own::Ptr{Cvoid})), client)
end

function node_ids(nodes)
    isnothing(nodes) && return Int32[]
    isempty(nodes) && throw(ArgumentError("`among` is empty; leave it out to mean everyone"))
    return Int32[node for node in nodes]
end

struct Job <: Member
    handle::Handle
    rank::Int
    world_size::Int
    local_rank::Int
    local_gpu_device_ids::Vector{Int}
end

for (Kind, prefix) in (DistributedRuntimeClient => :muster_client_, Job => :muster_job_)
    name(call) = Symbol(prefix, call)
    @eval begin
        function shutdown(member::$Kind)
            isopen(member) || return nothing
            try
                use(own -> @checked($(name(:shutdown))(own::Ptr{Cvoid})), member)
            finally
                close(member)
            end
        end

        check(member::$Kind) = use(own -> @checked($(name(:health))(own::Ptr{Cvoid})), member)

        store(member::$Kind) = use(member) do own
            make = out -> @checked $(name(:store))(own::Ptr{Cvoid}, out::Ref{Ptr{Cvoid}})
            # The view keeps its member from being finalized.
            Store(Handle(make, :store; state=member))
        end

        function barrier(member::$Kind, id::AbstractString; timeout::Real=300, among=nothing)
            ids = node_ids(among)
            use(member) do own
                @checked $(name(:barrier))(
                    own::Ptr{Cvoid}, id::Cstring, timeout::Cdouble, ids::Ptr{Int32},
                    length(ids)::Csize_t,
                )
            end
        end

        function live_nodes(member::$Kind; timeout::Real=300, among=nothing)
            ids = node_ids(among)
            nodes = items_of(member) do own, out
                @checked $(name(:live_nodes))(
                    own::Ptr{Cvoid}, timeout::Cdouble, ids::Ptr{Int32}, length(ids)::Csize_t,
                    out::Ref{Ptr{Cvoid}},
                )
            end
            return [Int(id) => life for (id, life) in reinterpret.(UInt64, nodes)]
        end
    end
end

"`check([member])` throws if the job has failed."
check

"`store([member])` is the key-value [`Store`](@ref) of a client, or of this process's job."
store

"""
    barrier([member], name; timeout=300, among=nothing)
    barrier(communicator)

Waits for the nodes `among`, or for all. A timeout's error lists those that are missing.
"""
barrier

"""
    live_nodes([member]; timeout=300, among=nothing)

Waits until every live node has asked, and gives each the same `id => incarnation` pairs.
"""
live_nodes
