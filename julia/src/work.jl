"""
A communicator's calls in the background, the oldest first. It holds them and their arrays until
they are done, and only then are they given finalizers, which therefore never wait.
"""
struct Started
    handles::Vector{Handle}
end

Started() = Started(Handle[])

is_done(work::Handle) = use(own -> @direct(muster_work_done(own::Ptr{Cvoid})::Cint) != 0, work)

# Those that hold a call. Without this root, a dropped communicator's arrays could be finalized, and
# so unmapped, before its own finalizer has stopped its thread. They do not keep the communicator.
const IN_FLIGHT = Base.IdSet{Started}()
# Guards their `handles` too. A finalizer may take it, as none runs on a thread that holds it.
const IN_FLIGHT_LOCK = Threads.SpinLock()

function hold!(started::Started, work::Handle)
    @lock IN_FLIGHT_LOCK begin
        push!(started.handles, work)
        push!(IN_FLIGHT, started)
    end
    return work
end

function drop_finished!(started::Started)
    isempty(started.handles) && return nothing  # Only the caller could add one.
    @lock IN_FLIGHT_LOCK begin
        while !isempty(started.handles) && is_done(first(started.handles))
            finalizer(free, popfirst!(started.handles))
        end
        isempty(started.handles) && delete!(IN_FLIGHT, started)
    end
    return nothing
end

function last_unfinished(started::Started)
    return @lock IN_FLIGHT_LOCK begin
        isempty(started.handles) || is_done(last(started.handles)) ? nothing : last(started.handles)
    end
end

after_free(started::Started) = drop_finished!(started)
is_in_use(started::Started) = !isnothing(last_unfinished(started))

# The other task's call may be waiting behind these, and would put off the abort that freeing makes.
function abort_unfinished(started::Started, communicator::Ptr{Cvoid})
    work = last_unfinished(started)
    isnothing(work) && return nothing
    reason = "the communicator was closed before its calls were done"
    @checked muster_communicator_abort(communicator::Ptr{Cvoid}, reason::Cstring)
    try
        use(own -> @checked(muster_work_wait(own::Ptr{Cvoid})), work)
    catch error
        error isa MusterError || rethrow()
    end
    return nothing
end

"""
A call in the background, which `async=true` gives. Leave its arrays alone until it is done. It has
`isready`, `wait`, and `fetch` for what the blocking call returns. It may be dropped: the call goes
on unless the communicator is dropped too, and a failure shows in the communicator's next call.
"""
struct Work{T}
    handle::Handle
    communicator::Communicator  # Which would abort the call if it were collected.
    result::T
end

Base.show(io::IO, work::Work) = print(io, "Muster.Work(", isready(work) ? "done" : "running", ")")

"Whether the call has ended, well or not. It never waits."
Base.isready(work::Work) = is_done(work.handle)

"""
    wait(work; timeout=nothing)::Bool

Waits for the call, and throws its error. False: it goes on, as `timeout` ran out.
"""
function Base.wait(work::Work; timeout::Union{Nothing,Real}=nothing)
    done = Ref{Cint}(1)
    GC.@preserve work use(work.handle) do own
        if isnothing(timeout)
            @checked muster_work_wait(own::Ptr{Cvoid})
        else
            @checked muster_work_wait_for(own::Ptr{Cvoid}, timeout::Cdouble, done::Ref{Cint})
        end
    end
    return done[] != 0
end

function Base.fetch(work::Work)
    wait(work)
    return work.result
end

"""
Makes `call(pointer, place for the work)`, which uses `arrays`. Returns the last of them, or with
`async` a `Work` that will.
"""
function perform(
    call::F, communicator::Communicator, async::Bool, arrays::Vararg{AbstractArray,N}
) where {F,N}
    return use(communicator; alone=true) do own
        started = communicator.handle.state::Started
        drop_finished!(started)
        if !async
            call(own, C_NULL)
            return last(arrays)
        end
        # What `ccall` would keep: the memory itself, which a resized vector lets go of.
        state = (arrays, map(array -> Base.cconvert(Ptr{eltype(array)}, array), arrays))
        # Ctrl-C must not come between the call's start and the holding of its arrays.
        handle = Base.disable_sigint() do
            hold!(started, Handle(out -> call(own, out), :work; state, held=true))
        end
        Work(handle, communicator, last(arrays))
    end
end
