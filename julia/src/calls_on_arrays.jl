# Each returns the array that it writes, or with `async=true` a `Work`. Ranks count from zero.

const Counts = Union{Nothing,AbstractVector{<:Integer}}

function common_type(input::AbstractArray, output::AbstractArray)
    type = type_number(input, "the input")
    type == type_number(output, "the output") && return type
    throw(ArgumentError("the input is $(eltype(input)), but the output is $(eltype(output))"))
end

# The library reads one count for each rank, and cannot see how many there are.
function counts_for(communicator::Communicator, name::String, counts::Counts)
    isnothing(counts) && return C_NULL
    is_sound = length(counts) == communicator.world_size && all(>=(0), counts)
    is_sound && return collect(Csize_t, counts)
    throw(ArgumentError("$name must have a length for each of $(communicator.world_size) ranks"))
end

"""
    allreduce!(communicator, array, op=+; order=:fixed, quantized=false, async=false)
    allreduce!(step, array, op=+)

Reduces in place with `+`, `*`, `min`, `max` or `:average`, to the same bits on every rank, and
returns `array`. It must be contiguous, and of floats or integers; or be an [`ExactSum`](@ref).
With `order=:fast` the bits may depend on the hosts. `quantized` sends 8 bits for each element.
"""
function allreduce!(
    communicator::Communicator, array::AbstractArray{T}, op=+;
    order::Symbol=:fixed, quantized::Bool=false, async::Bool=false,
) where {T}
    type, number = reduction(array, op)
    flags = allreduce_flags(order, quantized)
    return perform(communicator, async, array) do own, work
        @checked muster_communicator_allreduce_with(
            own::Ptr{Cvoid}, array::Ptr{T}, length(array)::Csize_t, type::Int32, number::Int32,
            flags::UInt32, work::Ptr{Ptr{Cvoid}},
        )
    end
end

"The root's array gets what [`allreduce!`](@ref) would give. The others' are only read."
function reduce!(
    communicator::Communicator, array::AbstractArray{T}, op=+; root::Integer, async::Bool=false
) where {T}
    type, number = reduction(array, op)
    return perform(communicator, async, array) do own, work
        @checked muster_communicator_reduce(
            own::Ptr{Cvoid}, array::Ptr{T}, length(array)::Csize_t, type::Int32, number::Int32,
            root::Int32, work::Ptr{Ptr{Cvoid}},
        )
    end
end

"`output` gets this rank's [`chunk`](@ref) of what [`allreduce!`](@ref) would give."
function reduce_scatter!(
    communicator::Communicator, input::AbstractArray{T}, output::AbstractArray, op=+;
    async::Bool=false,
) where {T}
    type, number = common_type(input, output), last(reduction(input, op))
    return perform(communicator, async, input, output) do own, work
        @checked muster_communicator_reduce_scatter(
            own::Ptr{Cvoid}, input::Ptr{T}, length(input)::Csize_t, output::Ptr{T},
            length(output)::Csize_t, type::Int32, number::Int32, work::Ptr{Ptr{Cvoid}},
        )
    end
end

"The part of `1:count` that [`reduce_scatter!`](@ref) gives to `rank`."
function chunk(communicator::Communicator, count::Integer, rank::Integer=communicator.rank)
    first, stop = Ref{Csize_t}(), Ref{Csize_t}()
    @checked muster_chunk_of(
        count::Csize_t, communicator.world_size::Int32, rank::Int32, first::Ref{Csize_t},
        stop::Ref{Csize_t},
    )
    return (Int(first[])+1):Int(stop[])
end

"`output` gets every rank's input, by rank. `counts` has their lengths, if they differ."
function allgather!(
    communicator::Communicator, input::AbstractArray{T}, output::AbstractArray;
    counts::Counts=nothing, async::Bool=false,
) where {T}
    type, lengths = common_type(input, output), counts_for(communicator, "counts", counts)
    return perform(communicator, async, input, output) do own, work
        @checked muster_communicator_allgather(
            own::Ptr{Cvoid}, input::Ptr{T}, length(input)::Csize_t, output::Ptr{T},
            length(output)::Csize_t, type::Int32, lengths::Ptr{Csize_t}, work::Ptr{Ptr{Cvoid}},
        )
    end
end

"""
Part r of `input` goes to rank r, and part r of `output` comes from it. The parts lie end to end,
and are of equal length unless both `input_counts` and `output_counts` are given.
"""
function all_to_all!(
    communicator::Communicator, input::AbstractArray{T}, output::AbstractArray;
    input_counts::Counts=nothing, output_counts::Counts=nothing, async::Bool=false,
) where {T}
    type = common_type(input, output)
    sent = counts_for(communicator, "input_counts", input_counts)
    received = counts_for(communicator, "output_counts", output_counts)
    return perform(communicator, async, input, output) do own, work
        @checked muster_communicator_all_to_all(
            own::Ptr{Cvoid}, input::Ptr{T}, length(input)::Csize_t, output::Ptr{T},
            length(output)::Csize_t, type::Int32, sent::Ptr{Csize_t}, received::Ptr{Csize_t},
            work::Ptr{Ptr{Cvoid}},
        )
    end
end

# The calls on one array and one rank.
for name in (:broadcast, :send, :receive)
    call = Symbol(:call_, name)
    @eval function $call(communicator, array::AbstractArray{T}, rank, async) where {T}
        type = type_number(array, "the array")
        return perform(communicator, async, array) do own, work
            @checked $(Symbol(:muster_communicator_, name))(
                own::Ptr{Cvoid}, array::Ptr{T}, length(array)::Csize_t, type::Int32, rank::Int32,
                work::Ptr{Ptr{Cvoid}},
            )
        end
    end
end

"Every rank's array gets the root's elements."
function bcast!(communicator::Communicator, array::AbstractArray; root::Integer, async::Bool=false)
    return call_broadcast(communicator, array, root, async)
end

"May wait until the peer receives, so ranks that send to each other use [`send_receive!`](@ref)."
function send(communicator::Communicator, array::AbstractArray; to::Integer, async::Bool=false)
    return call_send(communicator, array, to, async)
end

"Fills the array with the next message from a rank, which has the same type and length."
function receive!(
    communicator::Communicator, array::AbstractArray; from::Integer, async::Bool=false
)
    return call_receive(communicator, array, from, async)
end

"Sends and receives at once."
function send_receive!(
    communicator::Communicator, input::AbstractArray{T}, output::AbstractArray{U};
    to::Integer, from::Integer, async::Bool=false,
) where {T,U}
    sent, received = type_number(input, "the input"), type_number(output, "the output")
    return perform(communicator, async, input, output) do own, work
        @checked muster_communicator_send_receive(
            own::Ptr{Cvoid}, input::Ptr{T}, length(input)::Csize_t, sent::Int32, to::Int32,
            output::Ptr{U}, length(output)::Csize_t, received::Int32, from::Int32,
            work::Ptr{Ptr{Cvoid}},
        )
    end
end

# The calls on two arrays and a root.
for name in (:gather, :scatter)
    call = Symbol(:call_, name)
    @eval function $call(communicator, input::AbstractArray{T}, output, root, async) where {T}
        type = common_type(input, output)
        return perform(communicator, async, input, output) do own, work
            @checked $(Symbol(:muster_communicator_, name))(
                own::Ptr{Cvoid}, input::Ptr{T}, length(input)::Csize_t, output::Ptr{T},
                length(output)::Csize_t, type::Int32, root::Int32, work::Ptr{Ptr{Cvoid}},
            )
        end
    end
end

"The root's `output` gets every rank's input, by rank. The others' may be `nothing`."
function gather!(
    communicator::Communicator, input::AbstractArray{T}, output::Union{Nothing,AbstractArray};
    root::Integer, async::Bool=false,
) where {T}
    return call_gather(communicator, input, something(output, T[]), root, async)
end

"Each rank gets its part of the root's `input`. The others' may be `nothing`."
function scatter!(
    communicator::Communicator, input::Union{Nothing,AbstractArray}, output::AbstractArray{T};
    root::Integer, async::Bool=false,
) where {T}
    return call_scatter(communicator, something(input, T[]), output, root, async)
end

allreduce_flags(order::Symbol, quantized::Bool) =
    choice("order", order, (:fixed, :fast)) + 2quantized
