"""
    shared_array(T, dims...)

An `Array` of zeros that the other ranks of this host can reach, so that [`allreduce!`](@ref) adds it
up where it lies. It cannot be resized.
"""
function shared_array(::Type{T}, dims::Dims) where {T}
    isbitstype(T) || throw(ArgumentError("a shared array cannot hold $T"))
    all(>=(0), dims) || throw(ArgumentError("no length may be negative, as one of $dims is"))
    bytes = foldl(Base.checked_mul, dims; init=sizeof(T))
    memory = Ref{Ptr{Cvoid}}()
    @checked muster_shared_allocate(bytes::Csize_t, memory::Ref{Ptr{Cvoid}})
    array = unsafe_wrap(Array, Ptr{T}(memory[]), dims)
    # Since Julia 1.11, a reshaped array keeps only the Memory of its original alive.
    owner = hasfield(typeof(array), :ref) ? getfield(array, :ref).mem : array
    finalizer(_ -> @direct(muster_shared_free(memory[]::Ptr{Cvoid})::Cint), owner)
    return array
end

shared_array(::Type{T}, dims::Integer...) where {T} = shared_array(T, Int.(dims))
