# As collectives.cc, by the method of method.h.

using Muster

include("flags.jl")

const BATCH_SECONDS = 0.01

"The call, which takes a root; the array that it writes; and what a first call from rank 0 leaves."
function prepare(comm, operation, count)
    rank, ranks = comm.rank, comm.world_size
    part = cld(count, ranks)
    input = pattern(rank + 1, operation == "allgather" ? part : part * ranks)
    "--shared" in ARGS && (input = copyto!(Muster.shared_array(Float32, length(input)), input))
    output = zeros(Float32, operation == "reduce-scatter" ? part : part * ranks)
    return prepare(comm, operation, input, output, part)
end

function prepare(comm, operation, input, output, part)
    rank, ranks = comm.rank, comm.world_size
    total = ranks * (ranks + 1) ÷ 2
    parts(first) = reduce(vcat, pattern(each, part, first) for each in 1:ranks)
    if operation == "allreduce" && "--quantized" in ARGS
        average = pattern(total / ranks, length(input))
        return _ -> allreduce!(comm, input, :average; quantized=true), input, average
    elseif operation == "allreduce"
        return _ -> allreduce!(comm, input), input, pattern(total, length(input))
    elseif operation == "broadcast"
        return root -> Muster.bcast!(comm, input; root), input, pattern(1, length(input))
    elseif operation == "allgather"
        return _ -> Muster.allgather!(comm, input, output), output, parts(0)
    elseif operation == "reduce-scatter"
        sums = pattern(total, part, rank * part)
        return _ -> Muster.reduce_scatter!(comm, input, output), output, sums
    end
    return _ -> Muster.all_to_all!(comm, input, output), output, parts(rank * part)
end

function time_batch(call, comm, calls)
    barrier(comm)
    seconds = @elapsed for number in 1:calls
        call(number % comm.world_size)
    end
    return only(allreduce!(comm, [seconds], max))
end

function median_seconds(call, comm)
    calls = 2
    time_batch(call, comm, calls)  # Compiles it.
    while (seconds = time_batch(call, comm, calls)) < BATCH_SECONDS / 2
        calls *= floor(Int, min(BATCH_SECONDS / seconds, 8))
    end
    return sort([time_batch(call, comm, calls) for _ in 1:3])[2] / calls
end

function bind_to_processor(rank, ranks)
    allowed = Ref{UInt128}()
    @ccall(sched_getaffinity(0::Cint, 16::Csize_t, allowed::Ref{UInt128})::Cint) == 0 || return
    cores = filter(core -> isodd(allowed[] >> core), 0:127)
    length(cores) < ranks && return
    allowed[] = UInt128(1) << cores[rank+1]
    @ccall sched_setaffinity(0::Cint, 16::Csize_t, allowed::Ref{UInt128})::Cint
end

Muster.initialize()
bind_to_processor(Muster.process_id(), Muster.num_processes())
comm = Muster.Communicator()
for case in filter(!startswith("--"), ARGS)
    operation, bytes = split(case, ':')
    call, result, expected = prepare(comm, operation, parse(Int, bytes) ÷ 4)
    call(0)
    isapprox(result, expected; rtol="--quantized" in ARGS ? 0.02 : 0) || error("$case is wrong")
    microseconds = 1e6 * median_seconds(call, comm)
    comm.rank == 0 && println("{\"median_us\":$microseconds,\"peak_bytes\":$(Sys.maxrss())}")
end
