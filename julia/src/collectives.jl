# In the order of muster.h's numbers. BFloat16 is known by its name, as packages define it.
const TYPES = (
    UInt8, Float32, Float64, Int64, Float16, Union{}, Int8, Int32, UInt32, UInt64, Int16, UInt16,
    Bool,
)
const OPS = ((+, :sum), (max, :max), (min, :min), (*, :product), (:average,))
const TRANSPORTS = (:auto, :tcp, :shm)
const ALGORITHMS = (
    :auto, :direct, :star, :scatter, :ring, :log, :log_scatter, :tree, :per_host, :halving,
)
const CALL_STATES = (:running, :completed, :failed)

is_bfloat16(T::Type) = isprimitivetype(T) && nameof(T) == :BFloat16 && sizeof(T) == 2

"Muster's number for the elements of an array that it can use in place."
function type_number(array::AbstractArray, what::AbstractString)::Int32
    if !(array isa StridedArray && strides(array) == Base.size_to_strides(1, size(array)...))
        throw(ArgumentError("$what is a $(typeof(array)); Muster needs contiguous host memory"))
    end
    number = findfirst(==(is_bfloat16(eltype(array)) ? Union{} : eltype(array)), TYPES)
    isnothing(number) || return number - 1
    throw(ArgumentError("$what has elements of type $(eltype(array)), which Muster does not take"))
end

function reduction(array::AbstractArray, op)::Tuple{Int32,Int32}
    type = type_number(array, "the array")
    eltype(array) == Bool && throw(ArgumentError("a reduction takes floats and integers, not Bool"))
    number = findfirst(names -> op in names, OPS)
    isnothing(number) && throw(ArgumentError("op is $(repr(op)); use +, *, min, max or :average"))
    return (type, number - 1)
end

"""
    Listener(host="127.0.0.1", port=0; advertised_host=nothing, advertised_port=0)

The port on which a rank's peers reach it, for a [`Communicator`](@ref) with no coordinator.
"""
struct Listener <: Resource
    handle::Handle
    address::String
end

function Listener(
    host::AbstractString="127.0.0.1", port::Integer=0;
    advertised_host::Union{Nothing,AbstractString}=nothing, advertised_port::Integer=0,
)
    handle = Handle(:listener) do out
        @checked muster_listener_bind(
            host::Cstring, port::UInt16, something(advertised_host, "")::Cstring,
            advertised_port::UInt16, out::Ref{Ptr{Cvoid}},
        )
    end
    address = use(handle) do own
        unsafe_string(@direct muster_listener_address(own::Ptr{Cvoid})::Cstring)
    end
    return Listener(handle, address)
end

describe(listener::Listener) = listener.address

mutable struct CommunicatorOptions
    struct_size::Csize_t
    timeout::Cdouble
    transport::Int32
    rank::Int32
    addresses::Ptr{Cstring}
    world_size::Csize_t
    token::Cstring
    generation::UInt64
    connections::Int32
    algorithm::Int32
    CommunicatorOptions() = new()
end

"""
    Communicator(; timeout=300, transport=:auto)
    Communicator(listener, rank, addresses; token="", generation=0, timeout=300, transport=:auto,
                 connections=nothing, algorithm=:auto)

Deterministic collectives among all ranks of this process's job, or among those with the given
listeners. Every rank must make the same calls in the same order. The first failure sticks.
`connections` carry each TCP link's data, and `algorithm` serves every call that it can.
"""
struct Communicator <: Resource
    handle::Handle
    rank::Int
    world_size::Int
end

function new_communicator(make)
    handle = Handle(make, :communicator; state=Started())
    return use(handle) do own
        rank = @direct muster_communicator_rank(own::Ptr{Cvoid})::Int32
        Communicator(handle, rank, @direct muster_communicator_world_size(own::Ptr{Cvoid})::Int32)
    end
end

function link(connect; transport::Symbol, fields...)
    return with_options(
        CommunicatorOptions, :muster_communicator_options_init;
        transport=choice("transport", transport, TRANSPORTS), fields...,
    ) do options
        new_communicator(out -> connect(options, out))
    end
end

function Communicator(
    listener::Listener, rank::Integer, addresses::AbstractVector{<:AbstractString};
    token::AbstractString="", generation::Integer=0, timeout::Real=300, transport::Symbol=:auto,
    connections::Union{Nothing,Integer}=nothing, algorithm::Symbol=:auto,
)
    texts = String[address for address in addresses]
    pointers = Base.unsafe_convert.(Cstring, texts)
    return GC.@preserve texts pointers use(listener; alone=true) do own
        link(;
            rank, token, generation, timeout, transport, addresses=pointer(pointers),
            world_size=length(pointers), connections,
            algorithm=choice("algorithm", algorithm, ALGORITHMS),
        ) do options, out
            @checked muster_communicator_connect(
                own::Ptr{Cvoid}, options::Ref{CommunicatorOptions}, out::Ref{Ptr{Cvoid}}
            )
        end
    end
end

describe(communicator::Communicator) = "rank $(communicator.rank) of $(communicator.world_size)"

"Every rank's bytes, in the order of the ranks. Their lengths may differ."
function allgather_bytes(communicator::Communicator, data::Bytes)
    bytes = bytes_of(data)
    return items_of(communicator; alone=true) do own, out
        @checked muster_communicator_allgather_bytes(
            own::Ptr{Cvoid}, bytes::Ptr{UInt8}, length(bytes)::Csize_t, out::Ref{Ptr{Cvoid}}
        )
    end
end

function barrier(communicator::Communicator)
    use(own -> @checked(muster_communicator_barrier(own::Ptr{Cvoid})), communicator; alone=true)
end

"A communicator of the ranks that give the same `color`, ordered by `key` and then by rank."
function Base.split(communicator::Communicator, color::Integer; key::Integer=0)
    return use(communicator; alone=true) do own
        new_communicator() do out
            @checked muster_communicator_split(
                own::Ptr{Cvoid}, color::Int32, key::Int32, out::Ref{Ptr{Cvoid}}
            )
        end
    end
end

"""
From any thread: this rank's last calls, the oldest first. Each has a `call`, an `algorithm`, the
`time()` at which it `began`, and a `state` of `:running`, `:completed` or `:failed`.
"""
function recent_calls(communicator::Communicator)
    records = items_of(communicator) do own, out
        @checked muster_communicator_recent_calls(own::Ptr{Cvoid}, out::Ref{Ptr{Cvoid}})
    end
    return map(records) do bytes
        record = IOBuffer(bytes)
        began = read(record, Cdouble)
        algorithm = get((ALGORITHMS..., :shared), read(record, Int32) + 1, :unknown)
        state = CALL_STATES[read(record, Int32)+1]
        (; call=readuntil(record, '\0'), algorithm, began, state)
    end
end

"Sets for how many seconds a peer may be inactive."
function set_timeout!(communicator::Communicator, seconds::Real)
    use(communicator; alone=true) do own
        @checked muster_communicator_set_timeout(own::Ptr{Cvoid}, seconds::Cdouble)
    end
end

"From any thread: the pending call and all later ones fail, on every rank."
function abort(communicator::Communicator, reason::AbstractString="the program aborted")
    use(communicator) do own
        @checked muster_communicator_abort(own::Ptr{Cvoid}, reason::Cstring)
    end
end

"""
    ExactSum(length, max_terms; fraction_bits=32)

A sum of `Float32` arrays whose bits do not depend on order, or on which rank added what.
`max_terms` is the most values that all ranks together add to one element. It has `empty!`,
[`add!`](@ref), [`allreduce!`](@ref) and `copyto!(array, sum)`.
"""
struct ExactSum <: Resource
    handle::Handle
    length::Int
end

function ExactSum(length::Integer, max_terms::Integer; fraction_bits::Integer=32)
    handle = Handle(:exact_sum) do out
        @checked muster_exact_sum_create(
            length::Csize_t, max_terms::Int64, fraction_bits::Int32, out::Ref{Ptr{Cvoid}}
        )
    end
    return ExactSum(handle, length)
end

describe(sum::ExactSum) = "$(sum.length) elements"

function Base.empty!(sum::ExactSum)
    use(own -> @checked(muster_exact_sum_clear(own::Ptr{Cvoid})), sum; alone=true)
    return sum
end

"Adds `values` after the first `offset` elements. One that is not finite throws `:out_of_range`."
function add!(sum::ExactSum, values::AbstractArray{Float32}; offset::Integer=0)
    type_number(values, "the array")
    use(sum; alone=true) do own
        @checked muster_exact_sum_add(
            own::Ptr{Cvoid}, values::Ptr{Float32}, length(values)::Csize_t, offset::Csize_t
        )
    end
    return sum
end

function Base.copyto!(values::StridedArray{Float32}, sum::ExactSum; offset::Integer=0)
    type_number(values, "the array")
    use(sum; alone=true) do own
        @checked muster_exact_sum_read(
            own::Ptr{Cvoid}, values::Ptr{Float32}, length(values)::Csize_t, offset::Csize_t
        )
    end
    return values
end

function allreduce!(over, sum::ExactSum)
    use(sum; alone=true) do own
        integers = @direct muster_exact_sum_data(own::Ptr{Cvoid})::Ptr{Int64}
        allreduce!(over, unsafe_wrap(Array, integers, sum.length))
    end
    return sum
end
