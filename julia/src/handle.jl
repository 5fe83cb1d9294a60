"Owns an object of the library, which tasks may use and close in any order."
mutable struct Handle
    pointer::Ptr{Cvoid}
    const kind::Symbol  # As in muster_KIND_free.
    const state::Any    # Memory that the object uses.
    const lock::Threads.SpinLock
    users::Int
    busy::Bool  # In a call that must be alone.
    closed::Bool
end

# Those that peers may be waiting on go before those that wait for peers.
const EXIT_ORDER = (:communicator, :replica, :job, :client, :service)
const HANDLES = WeakKeyDict{Handle,Nothing}()

"Calls `make` with the place for a new object. If it is `held`, it gets no finalizer yet."
function Handle(make::F, kind::Symbol; state=nothing, held::Bool=false) where {F}
    out = Ref(C_NULL)
    make(out)
    return adopt(out[], kind, state, held)
end

Base.@nospecializeinfer function adopt(
    pointer::Ptr{Cvoid}, kind::Symbol, @nospecialize(state), held::Bool
)
    handle = Handle(pointer, kind, state, Threads.SpinLock(), 0, false, false)
    held || finalizer(free, handle)
    kind in EXIT_ORDER && (HANDLES[handle] = nothing)
    return handle
end

function free(handle::Handle)
    pointer, handle.pointer = handle.pointer, C_NULL
    handle.closed = true
    pointer == C_NULL && return nothing
    destroy = symbol(Symbol(:muster_, handle.kind, :_free))
    Base.disable_sigint() do
        @static if VERSION >= v"1.12"
            @ccall gc_safe = true $destroy(pointer::Ptr{Cvoid})::Cvoid
        else
            @ccall $destroy(pointer::Ptr{Cvoid})::Cvoid
        end
    end
    return after_free(handle.state)
end

after_free(state) = nothing

"Whether a thread of the library may be using this memory."
is_in_use(state) = false

"Called by `close` when the object cannot be freed yet, because another task is using it."
abort_unfinished(state, pointer::Ptr{Cvoid}) = nothing

"Calls `body` with the pointer. With `alone`, a second such call meanwhile is an error."
function use(body::F, handle::Handle; alone::Bool=false) where {F}
    problem = @lock handle.lock begin
        if handle.closed
            "is closed"
        elseif alone && handle.busy
            "is in a call already; it takes one at a time"
        else
            handle.users += 1
            handle.busy |= alone
            nothing
        end
    end
    isnothing(problem) || throw(MusterError("this $(handle.kind) $problem"))
    try
        return body(handle.pointer)
    finally
        end_use(handle, alone)
    end
end

function end_use(handle::Handle, alone::Bool)
    was_last = @lock handle.lock begin
        handle.busy &= !alone
        (handle.users -= 1) == 0 && handle.closed
    end
    was_last && free(handle)
    return nothing
end

function Base.close(handle::Handle)
    # As one more user, so that no other task frees the object meanwhile.
    is_shared = @lock handle.lock begin
        handle.closed && return nothing
        handle.closed = true
        (handle.users += 1) > 1
    end
    try
        is_shared && abort_unfinished(handle.state, handle.pointer)
    finally
        end_use(handle, false)
    end
    return nothing
end

function close_at_exit(status::Integer)
    handles = collect(keys(HANDLES))
    for kind in EXIT_ORDER, handle in handles
        handle.kind == kind || continue
        # After a failure nothing waits: the end of the process tells the peers. Work is aborted
        # all the same, as finalizers may yet unmap its arrays.
        (status == 0 || is_in_use(handle.state)) && close(handle)
        handle.closed, handle.pointer = true, C_NULL
    end
end

"What holds a `Handle`. It is freed by `close`, by its finalizer, or when Julia exits."
abstract type Resource end

use(body::F, resource::Resource; alone::Bool=false) where {F} = use(body, resource.handle; alone)
Base.close(resource::Resource) = close(resource.handle)
Base.isopen(resource::Resource) = !resource.handle.closed

describe(::Resource) = ""

function Base.show(io::IO, resource::Resource)
    parts = filter(!isempty, [describe(resource), isopen(resource) ? "" : "closed"])
    print(io, "Muster.", nameof(typeof(resource)), "(", join(parts, ", "), ")")
end
