mutable struct ReplicaOptions
    struct_size::Csize_t
    coordinator::Cstring
    token::Cstring
    bind_address::Cstring
    rank::Int32
    world_size::Int32
    transport::Int32
    hosting::Int32
    initial_step::Int64
    hash_interval::Int64
    connect_timeout::Cdouble
    collective_timeout::Cdouble
    quorum_timeout::Cdouble
    coordinator_timeout::Cdouble
    shutdown_timeout::Cdouble
    checkpoint_dir::Cstring
    checkpoint_every::Int64
    checkpoints_kept::Int32
    ranks_per_replica::Int32
    leave_timeout::Cdouble
    leave_on_sigterm::Int32
    runtime_handles_sigint::Int32
    checkpoint_interval::Cdouble
    heal_in_background::Int32
    shares_by_speed::Int32
    ReplicaOptions() = new()
end

struct Buffer
    name::Cstring
    data::Ptr{Cvoid}
    count::Csize_t
    type::Int32
    changes_in_step::Int32
    shape::Ptr{Int64}
    dimensions::Csize_t
end

"""
    Replica(state; buffers=(;), keywords...)

One copy of the training state, which stays equal to the others while processes die. `state` is a
named tuple or dict of arrays, perhaps nested. They are healed in place, may change only after a
[`commit!`](@ref) that returned true, and must be neither replaced nor resized. `buffers` are further arrays that the forward pass
changes: they are put back when a step does not commit, and made equal when it does.

The keywords are the fields of `muster_replica_options`, with seconds for the timeouts.
"""
mutable struct Replica <: Resource
    const handle::Handle
    const rank::Int
    const world_size::Int
    const containers::Tuple
    const places::Vector{Pair{String,Ptr{Cvoid}}}
    attempts::Int
    left::Bool
    finished::Bool
end

const Container = Union{NamedTuple,Tuple,AbstractDict}

"Names each array of nested containers by its path."
function flatten(tree, path::String="", found=Pair{String,AbstractArray}[])
    if tree isa Container
        for (key, child) in pairs(tree)
            flatten(child, isempty(path) ? "$key" : "$path/$key", found)
        end
    elseif tree isa AbstractArray && !isempty(path)
        push!(found, path => tree)
    else
        what = isempty(path) ? "the state" : "the state's $(repr(path))"
        throw(ArgumentError("$what is a $(typeof(tree)); give a named tuple or dict of arrays"))
    end
    return found
end

function places_in(containers::Tuple)
    return Pair{String,Ptr{Cvoid}}[
        name => pointer(array) for tree in containers for (name, array) in flatten(tree)
    ]
end

function Replica(state; buffers=(;), transport::Symbol=:auto, hosting::Symbol=:auto, keywords...)
    for name in keys(keywords)
        known = name in fieldnames(ReplicaOptions) && name != :struct_size
        known || throw(ArgumentError("a Replica has no keyword `$name`"))
    end
    # Other languages' arrays are row-major, so the same memory has the reverse shape there.
    parts = [
        (; name, array, changes, shape=reverse!(Int64[size(array)...]))
        for (changes, group) in (false => state, true => buffers) for (name, array) in flatten(group)
    ]
    described = map(parts) do (; name, array, changes, shape)
        type = type_number(array, "the state's $(repr(name))")
        text = Base.unsafe_convert(Cstring, name)
        Buffer(text, pointer(array), length(array), type, changes, pointer(shape), length(shape))
    end
    handle = with_options(
        ReplicaOptions, :muster_replica_options_init;
        transport=choice("transport", transport, TRANSPORTS),
        hosting=choice("hosting", hosting, HOSTINGS), runtime_handles_sigint=1, keywords...,
    ) do options
        Handle(:replica; state=parts) do out
            @checked muster_replica_create(
                Buffer[described...]::Ptr{Buffer}, length(described)::Csize_t,
                options::Ref{ReplicaOptions}, out::Ref{Ptr{Cvoid}},
            )
        end
    end
    return use(handle) do own
        rank = @direct muster_replica_rank(own::Ptr{Cvoid})::Int32
        world_size = @direct muster_replica_world_size(own::Ptr{Cvoid})::Int32
        containers = (state, buffers)
        Replica(handle, rank, world_size, containers, places_in(containers), 0, false, false)
    end
end

describe(replica::Replica) = "rank $(replica.rank) of $(replica.world_size)"

"For the calls in which the library reads or writes the state."
function use_state(body, replica::Replica)
    places = places_in(replica.containers)
    if places != replica.places && !issetequal(places, replica.places)
        name = repr(first(first(symdiff(places, replica.places))))
        throw(MusterError("the state's $name was replaced or resized; change it in place, with .="))
    end
    return use(body, replica; alone=true)
end

"""
One attempt at one step, which must end in one of [`commit!`](@ref), [`skip!`](@ref) and
[`veto!`](@ref). Its `number` is how many steps came before it. `members` replicas share it, and
this one's `member_index` counts from zero. Those from `active_members` on are hot spares. A
`learner` is a new process that runs the step beside the members, without being one.
"""
struct Step
    replica::Replica
    number::Int
    members::Int
    member_index::Int
    active_members::Int
    learner::Bool
    attempt::Int
end

function replica_of(step::Step)
    step.attempt == step.replica.attempts && return step.replica
    throw(MusterError("this attempt at step $(step.number) has ended"))
end

function next_step(replica::Replica, total::Integer)::Union{Nothing,Step}
    number, members, index, active = Ref{Int64}(), Ref{Int32}(), Ref{Int32}(), Ref{Int32}()
    return use_state(replica) do own
        @checked muster_replica_next(own::Ptr{Cvoid}, total::Int64, number::Ref{Int64})
        number[] < 0 && return nothing
        @checked muster_step_members(own::Ptr{Cvoid}, members::Ref{Int32}, index::Ref{Int32})
        @checked muster_step_active_members(own::Ptr{Cvoid}, active::Ref{Int32})
        learner = Ref{Int32}()
        @checked muster_step_learner(own::Ptr{Cvoid}, learner::Ref{Int32})
        Step(replica, number[], members[], index[], active[], learner[] != 0, replica.attempts += 1)
    end
end

"""
    steps(body, replica, total)

Calls `body` with each attempt until `total` steps are done, joining and healing as needed. A step
that does not commit comes again. On return the state is the job's final one. [`stop!`](@ref) ends
the job early. An exception from `body` drops out of the job.
"""
function steps(body, replica::Replica, total::Integer)
    if replica.finished
        throw(MusterError("this replica's loop has ended; `total` counts the whole job's steps"))
    end
    try
        while !replica.left && (step = next_step(replica, total)) !== nothing
            body(step)
        end
        replica.finished = true
    catch
        isopen(replica) && use(replica) do own
            @checked muster_replica_fail(own::Ptr{Cvoid}, "its step loop threw"::Cstring)
        end
        rethrow()
    end
end

"This member's part of `1:count`. The members' parts cover it exactly once."
function share(step::Step, count::Integer)
    first, stop = Ref{Int64}(), Ref{Int64}()
    use(replica_of(step); alone=true) do own
        @checked muster_step_share(
            own::Ptr{Cvoid}, count::Int64, first::Ref{Int64}, stop::Ref{Int64}
        )
    end
    return (first[]+1):stop[]
end

function allreduce!(
    step::Step, array::AbstractArray{T}, op=+; order::Symbol=:fixed, quantized::Bool=false
) where {T}
    type, number = reduction(array, op)
    flags = allreduce_flags(order, quantized)
    use(replica_of(step); alone=true) do own
        @checked muster_step_allreduce_with(
            own::Ptr{Cvoid}, array::Ptr{T}, length(array)::Csize_t, type::Int32, number::Int32,
            flags::UInt32,
        )
    end
    return array
end

"True: every member's results are whole, so apply the update now. False: leave the state alone."
function commit!(step::Step)
    committed = Ref{Cint}()
    use_state(replica_of(step)) do own
        @checked muster_step_commit(own::Ptr{Cvoid}, committed::Ref{Cint})
    end
    return committed[] != 0
end

"Moves on without an update, on every member: for a batch that gave NaN."
function skip!(step::Step)
    use_state(own -> @checked(muster_step_skip(own::Ptr{Cvoid})), replica_of(step))
end

"Has every member redo the step. Five in a row fail the job, with the last reason."
function veto!(step::Step, reason::AbstractString)
    use_state(replica_of(step)) do own
        @checked muster_step_veto(own::Ptr{Cvoid}, reason::Cstring)
    end
end

"Ends the job for every member after this step. Call it before or after the commit."
function stop!(step::Step)
    use(own -> @checked(muster_step_stop(own::Ptr{Cvoid})), replica_of(step); alone=true)
end

"""
Leaves a job that goes on, and ends the loop. Call it once the last update is applied. Returns
whether another replica has the job's state.
"""
function leave!(replica::Replica)
    replica.left = true
    handed_over = Ref{Cint}()
    use_state(replica) do own
        @checked muster_replica_leave(own::Ptr{Cvoid}, handed_over::Ref{Cint})
    end
    return handed_over[] != 0
end

"Has [`steps`](@ref) throw a `MusterError` with the code `:left` once its next step has ended."
function leave_after_step!(replica::Replica)
    use(own -> @direct(muster_replica_leave_after_step(own::Ptr{Cvoid})::Cvoid), replica)
end
