using Muster: all_to_all!, allgather!, bcast!, chunk, gather!, receive!, recent_calls, reduce!
using Muster: reduce_scatter!, scatter!, send, send_receive!

function world(size; keywords...)
    listeners = [Listener() for _ in 1:size]
    addresses = [listener.address for listener in listeners]
    return at_once(rank -> Communicator(listeners[rank+1], rank, addresses; keywords...), 0:size-1)
end

primitive type BFloat16 16 end

@testset "the calls on arrays, with async=$async" for async in (false, true)
    input(rank) = Int32.(10rank .+ (1:6))
    everything, total = vcat(input.(0:2)...), sum(input, 0:2)
    results = at_once(world(3)) do own
        rank, mine, blank = own.rank, input(own.rank), length -> zeros(Int32, length)
        calls = [
            allreduce!(own, copy(mine), min; order=:fast, async) => input(0),
            reduce!(own, copy(mine), *; root=1, async) => rank == 1 ? .*(input.(0:2)...) : mine,
            reduce_scatter!(own, view(mine, 1:4), blank(length(chunk(own, 4))); async) =>
                total[[1:2, 3:3, 4:4][rank+1]],
            allgather!(own, mine, blank(18); async) => everything,
            allgather!(own, mine[1:rank], blank(3); counts=0:2, async) => [11, 21, 22],
            bcast!(own, [rank == 2]; root=2, async) => [true],
            gather!(own, mine, rank == 1 ? blank(18) : nothing; root=1, async) =>
                rank == 1 ? everything : [],
            scatter!(own, rank == 2 ? everything : nothing, blank(6); root=2, async) => mine,
            all_to_all!(own, mine, blank(6); async) => 2rank .+ [1, 2, 11, 12, 21, 22],
            all_to_all!(
                own, mine, blank(3rank + 3); input_counts=1:3, output_counts=fill(rank + 1, 3),
                async,
            ) => vcat([input(from)[[1:1, 2:3, 4:6][rank+1]] for from in 0:2]...),
            send_receive!(own, mine, blank(6); to=mod(rank + 1, 3), from=mod(rank - 1, 3), async) =>
                input(mod(rank - 1, 3)),
        ]
        rank == 0 && push!(calls, send(own, mine; to=2, async) => mine)
        rank == 2 && push!(calls, receive!(own, blank(6); from=0, async) => input(0))
        @assert all(call -> first(call) isa Muster.Work, calls) == async
        [fetch(result) => expected for (result, expected) in calls]
    end
    for (result, expected) in Iterators.flatten(results)
        @test result == expected
    end
end

@testset "types, the fold order and rounding" begin
    ranks = world(3; transport=:tcp, connections=2, algorithm=:ring)
    reduced(input, op=+; keywords...) =
        only(unique(at_once(own -> allreduce!(own, input(own.rank), op; keywords...), ranks)))
    for T in (Float16, Float64, Int8, UInt8, Int16, UInt16, UInt32, Int64, UInt64)
        @test reduced(rank -> T[2rank + 1], :average) == [3]
    end
    # Chunk c starts from rank c's value, and only the last one adds the two large ones first.
    @test reduced(rank -> fill(Float32[1f8, 1, -1f8][rank+1], 3)) == [0, 0, 1]
    @test last(recent_calls(ranks[1])).algorithm == :ring
    # Rounding each partial sum would lose the ones.
    @test reduced(rank -> Float16[rank == 0 ? 2048 : 1]) == [2050]
    bits = rank -> reinterpret(BFloat16, UInt16[rank == 0 ? 0x4380 : 0x3f80])  # 256 and 1.
    @test reinterpret(UInt16, reduced(bits)) == [0x4381]
    values = Float32.(sin.(1:1000))
    rough = reduced(_ -> copy(values); quantized=true)
    @test 1e-4 < maximum(abs, rough - 3values) < 0.1
end

@testset "split" begin
    @test at_once(world(3)) do own
        part = split(own, own.rank % 2; key=-own.rank)
        part.rank, allgather!(part, [own.rank], zeros(Int, part.world_size))
    end == [(1, [2, 0]), (0, [1]), (0, [2, 0])]
end

@testset "a refused argument harms nothing, and ranks that are out of step fail" begin
    ranks = world(2)
    @test_throws "output is Int64" allgather!(ranks[1], [1.0], [1, 2])
    @test_throws "each of 2 ranks" allgather!(ranks[1], [1], [1, 2]; counts=[2])
    @test_throws "or neither" all_to_all!(ranks[1], [1, 2], [1, 2]; input_counts=[1, 1])
    failures = at_once(own -> failure_of(() -> bcast!(own, [1]; root=own.rank)), ranks)
    @test all(failure -> occursin("out of step", failure.message), failures)
end

@testset "work" begin
    ranks = world(2)
    dropped() = (allreduce!(ranks[1], ones(10^5); async=true); nothing)
    dropped()
    work = allreduce!(ranks[1], [1]; async=true)
    GC.gc()
    @test !isready(work) && !wait(work; timeout=0.01)
    @test allreduce!(ranks[2], ones(10^5)) == fill(2, 10^5)
    @test allreduce!(ranks[2], [2]) == fetch(work) == [3]

    blocked = Threads.@spawn failure_of(() -> barrier(ranks[1]))
    while last(recent_calls(ranks[1])).state != :running
        yield()
    end
    record = last(recent_calls(ranks[1]))
    @test startswith(record.call, "barrier") && isapprox(record.began, time(); atol=3600)
    Muster.abort(ranks[1], "tired")
    @test fetch(blocked).code == :aborted
    @test_throws "tired" wait(receive!(ranks[1], [0]; from=1, async=true))

    # Neither finalizer may wait for the peer, which never calls.
    ranks = world(2)
    work = allreduce!(ranks[1], [1]; async=true)
    finalize(work.handle)
    finalize(ranks[1].handle)
    @test_throws "closed before" wait(work)
end

@testset "a dropped communicator is collected, and stops before its arrays are finalized" begin
    listeners = [Listener(), Listener()]
    link(rank) = Communicator(listeners[rank+1], rank, [each.address for each in listeners])
    peer = Threads.@spawn link(1)
    was_stopped = Ref{Union{Nothing,Bool}}(nothing)
    @noinline function start_and_drop()
        own = link(0)
        started = own.handle.state.handles
        # The newest finalizer runs first, so this one is ahead of the communicator's.
        array = finalizer(_ -> was_stopped[] = isempty(started), ones(10^5))
        allreduce!(own, array; async=true)
        return nothing
    end
    start_and_drop()
    foreach(_ -> GC.gc(), 1:4)
    @test was_stopped[] === true
    @test_throws "closed before" allreduce!(fetch(peer), ones(10^5))
end

@testset "closing aborts the work that another thread's call waits behind" begin
    ranks = world(2; timeout=3600)
    work = receive!(ranks[1], [0]; from=1, async=true)
    blocked = Threads.@spawn failure_of(() -> barrier(ranks[1]))
    while !(@lock ranks[1].handle.lock ranks[1].handle.busy)
        yield()
    end
    close(ranks[1])
    @test isready(work)
    close(ranks[2])
    @test occursin("closed before", fetch(blocked).message)
    @test_throws "closed before" wait(work)
end

@testset "exit with status $status aborts unfinished work" for status in (0, 3)
    script = """
    using Muster
    listeners = [Muster.Listener(), Muster.Listener()]
    link(rank) = Muster.Communicator(listeners[rank+1], rank, [each.address for each in listeners])
    ranks = fetch.([Threads.@spawn link(rank) for rank in 0:1])
    allreduce!(ranks[1], ones(10^5); async=true)
    exit($status)
    """
    julia = `$(Base.julia_cmd()) --project=$(Base.active_project()) --threads=3`
    @test run(ignorestatus(`$julia -e $script`)).exitcode == status
end

@testset "shared arrays" begin
    results = at_once(world(2)) do own
        array = vec(Muster.shared_array(Float32, 40, 50))
        GC.gc()
        allreduce!(own, array .+= own.rank + 1)
        (array, last(recent_calls(own)).algorithm)
    end
    @test results == fill((fill(3.0f0, 2000), :shared), 2)
    @test_throws ArgumentError Muster.shared_array(String, 1)
    @test_throws MusterError Muster.shared_array(UInt8, 2^60)
end
