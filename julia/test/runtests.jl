# Run with at least four threads: some tests have ranks wait for each other.

using Muster
using Muster: Communicator, ExactSum, Listener, Replica, connect, shutdown
using Test

function failure_of(call)
    try
        call()
    catch error
        return error
    end
    return nothing
end

at_once(body, items) = fetch.([Threads.@spawn body(item) for item in items])

struct SiteDetector <: Muster.AbstractClusterEnvDetector end
Muster.is_env_present(::SiteDetector) = haskey(ENV, "SITE_SLOT")
Muster.get_coordinator_address(::SiteDetector, _) = nothing
Muster.get_process_count(::SiteDetector) = 1
Muster.get_process_id(::SiteDetector) = 0
Muster.get_local_process_id(::SiteDetector) = parse(Int, ENV["SITE_SLOT"])

@testset "Muster" begin
    @testset "a lone job, and its store" begin
        @test !Muster.is_initialized()
        @test_throws "initialize() first" Muster.store()
        Muster.initialize(; local_gpu_device_ids=[2, 3])
        @test (Muster.local_rank(), Muster.num_processes()) == (0, 1)
        @test Muster.local_gpu_device_ids() == [2, 3]
        @test_throws "initialized already" Muster.initialize()

        store = Muster.with_prefix(Muster.store(), "run")
        Muster.set!(store, "a/x" => "é", "a/y" => UInt8[0, 255])
        @test Muster.list(store, "a") == ["a/x" => codeunits("é"), "a/y" => [0, 255]]
        @test fetch(Muster.store(), ["run/a/y"]) == [[0, 255]]
        @test failure_of(() -> Muster.set!(store, "a/x" => ""; overwrite=false)).code == :already_exists
        @test !haskey(delete!(store, "a"), "a/x")
        @test_throws KeyError store["a/x"]
        @test failure_of(() -> fetch(store, "a/x"; timeout=0.01)).code == :deadline_exceeded
        @test Muster.add!(store, "n", 5) + Muster.add!(store, "n") == 11
        @test Muster.compare_and_set!(store, "c", "", "1") == (done=false, value=nothing)
        @test Muster.compare_and_set!(store, "c", nothing, "") == (done=true, value=UInt8[])
        @test Muster.compare_and_set!(store, "c", "", "2").done
        @test_throws ArgumentError store["nul\0"] = "x"

        shutdown()
        shutdown()
        @test !Muster.is_initialized()
        @test_throws MusterError store["c"]
    end

    @testset "detectors" begin
        withenv("RANK" => "1", "WORLD_SIZE" => "4", "MASTER_ADDR" => "head", "MASTER_PORT" => "1") do
            torchrun = Muster.TorchrunEnvDetector()
            @test filter(Muster.is_env_present, Muster.DETECTORS) == [torchrun]
            @test (Muster.get_process_id(torchrun), Muster.get_process_count(torchrun)) == (1, 4)
            @test startswith(Muster.get_coordinator_address(torchrun, 300), "head:")
            Muster.initialize(; cluster_detection_method="deactivate")
            @test Muster.num_processes() == 1
            shutdown()
        end
        @test_throws "not one of" Muster.initialize(; cluster_detection_method=:lsf)
        @test_throws "did not start" Muster.initialize(; cluster_detection_method=SiteDetector())
        pushfirst!(Muster.DETECTORS, SiteDetector())
        withenv(Muster.initialize, "SITE_SLOT" => "3")
        @test Muster.local_gpu_device_ids() == [3]
        shutdown()
    end

    @testset "a service and its clients" begin
        service = DistributedRuntimeService("127.0.0.1:0", 2; heartbeat_interval_in_seconds=60)
        clients = [DistributedRuntimeClient(service.address, id) for id in 0:1]
        at_once(clients) do client
            # A collection must not wait for the thread that is in `connect` already.
            GC.gc()
            connect(client)
            barrier(client, "both")
        end
        @test first.(only(unique(at_once(Muster.live_nodes, clients)))) == [0, 1]
        @test_throws "rank 1 did not reach" barrier(clients[1], "alone"; timeout=0.01)
        barrier(clients[1], "subset"; among=[0])

        # The finalizer takes part in the shutdown, or the other's would fail.
        at_once(call -> call(), [() -> shutdown(clients[1]), () -> finalize(clients[2].handle)])
        @test repr(clients[2]) == "Muster.DistributedRuntimeClient(process 1, closed)"
        shutdown(service)
        late = DistributedRuntimeClient(service.address, 0; init_timeout_in_seconds=0)
        @test_throws service.address connect(late)
    end

    @testset "collectives" begin
        listeners = [Listener(), Listener()]
        addresses = [listener.address for listener in listeners]
        ranks = at_once(rank -> Communicator(listeners[rank+1], rank, addresses), 0:1)
        results = at_once(ranks) do own
            matrix = fill(Float32(own.rank + 1), 2, 3)
            allreduce!(own, view(matrix, :, 2:3))
            barrier(own)
            matrix[1, :], allreduce!(own, [own.rank], max), allgather_bytes(own, "x"^own.rank)
        end
        @test results == [([r, 3, 3], [1], [UInt8[], [0x78]]) for r in 1:2]

        @test_throws "contiguous" allreduce!(ranks[1], view(zeros(4), 1:2:4))
        @test_throws "contiguous" allreduce!(ranks[1], 1:3)
        @test_throws "not Bool" allreduce!(ranks[1], [true])
        @test_throws "max or :average" allreduce!(ranks[1], [1], -)
        close(ranks[2])
        @test failure_of(() -> barrier(ranks[1])).rank == 1
        @test_throws "is closed" barrier(ranks[2])
    end

    include("calls_on_arrays.jl")

    @testset "replicas" begin
        service = DistributedRuntimeService("127.0.0.1:0", 2)
        results = at_once(0:1) do rank
            weights, seen, sum = fill(Float32(rank), 1), [0], ExactSum(1, 4)
            replica = Replica((; weights); buffers=(; seen), coordinator=service.address, rank, world_size=2)
            may_veto = rank == 1
            steps(replica, 5) do step
                empty!(sum)
                foreach(i -> Muster.add!(sum, view(Float32[0, i], 2:2)), share(step, 4))
                seen .+= 1 + rank
                allreduce!(step, sum)
                if step.number == 1 && may_veto
                    may_veto = false
                    veto!(step, "once")
                elseif step.number == 3
                    skip!(step)
                elseif commit!(step)
                    weights .+= copyto!(similar(weights), sum)
                end
            end
            (weights, seen)
        end
        @test results == [([40], [4]), ([40], [4])]

        @test_throws "no keyword `colour`" Replica((;); colour=1)
        @test_throws "\"text\"" Replica((text=["a"],))
        @test_throws "was not ended" steps(identity, Replica((weights=[1.0],)), 2)
        @test_throws "\"layer/rate\" is a Float64" Replica((; layer=(; rate=0.1)))
        nested = Dict(:layer => Dict(:w => [1.0]))
        @test_throws "\"layer/w\" was replaced" steps(Replica(nested), 2) do step
            commit!(step) && (nested[:layer][:w] += [1.0])
        end
        swapped = Dict(:a => [1.0], :b => [2.0])
        @test_throws "was replaced" steps(Replica(swapped), 2) do step
            commit!(step) && ((swapped[:a], swapped[:b]) = (swapped[:b], swapped[:a]))
        end
        reordered = Dict("$number" => [0.0] for number in 1:9)
        order = collect(keys(reordered))
        steps(step -> (sizehint!(reordered, 1000); commit!(step)), Replica(reordered), 2)
        @test collect(keys(reordered)) != order
        attempts, once = [], Replica((;))
        @test_throws "step 0 has ended" steps(s -> commit!(first(push!(attempts, s))), Replica((;)), 2)
        steps(commit!, once, 1)
        @test_throws "whole job" steps(commit!, once, 1)
        taken = [0]
        steps(Replica((; taken)), 9) do step
            commit!(step) && (taken .+= step.active_members)
            step.number == 2 && stop!(step)
        end
        @test taken == [3]
        growing = [1.0]
        @test_throws "resized" steps(Replica((; growing)), 2) do step
            resize!(growing, 10^6)
            commit!(step)
        end
    end

    @testset "Ctrl-C ends a wait" begin
        script = """
        using Muster
        Base.exit_on_sigint(false)
        Muster.initialize()
        store = Muster.store()
        try fetch(store, "warm"; timeout=0) catch end
        try
            run(`sh -c "sleep 1; kill -INT \$(getpid())"`; wait=false)
            fetch(store, "never"; timeout=600)
        catch error
            print(typeof(error), " ", haskey(store, "never"))
        end
        """
        julia = `$(Base.julia_cmd()) --project=$(Base.active_project()) --threads=1,0`
        @test read(`$julia -e $script`, String) == "InterruptException false"
    end
end
