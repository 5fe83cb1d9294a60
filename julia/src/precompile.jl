# A process that replaces a dead one would otherwise compile these while the job waits for it.

precompile(initialize, ())
precompile(close_at_exit, (Int32,))
precompile(Communicator, ())
precompile(barrier, (String,))
precompile(barrier, (Communicator,))
precompile(process_id, ())
precompile(num_processes, ())
precompile(new_replica, (Vector{Any}, Symbol, Symbol, Any))
precompile(children_of, (Union{NamedTuple,Tuple},))
precompile(count_unmoved, (Places, Int, typeof((;))))
precompile(next_step, (Replica, Int))
precompile(share, (Step, Int))
precompile(commit!, (Step,))
precompile(fail!, (Replica, String))
precompile(close, (Replica,))

let given = (coordinator=nothing, rank=nothing, world_size=nothing)
    for detector in DETECTORS
        precompile(is_env_present, (typeof(detector),))
        precompile(apply_detection, (typeof(detector), typeof(given), Int))
    end
end

for Options in (JobOptions, CommunicatorOptions, ReplicaOptions)
    for T in (Int, Int32, Float64, Bool, Cstring)
        precompile(setproperty!, (Options, Symbol, T))
    end
end

for T in (Float32, Float64), dimensions in 1:2
    A = Array{T,dimensions}
    precompile(buffer_for, (String, A, Bool))
    precompile(count_unmoved, (Places, Int, A))
    for Key in (String, Symbol)
        precompile(children_of, (Dict{Key,A},))
        precompile(count_unmoved, (Places, Int, Dict{Key,A}))
    end
    precompile(allreduce!, (Step, A))
    precompile(allreduce!, (Communicator, A))
end
