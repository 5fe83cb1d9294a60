"""
Keeps distributed training running when processes die.

[`Muster.initialize`](@ref) finds this process's place under its launcher, and gives a store,
barriers and collectives. [`Muster.Replica`](@ref) is the step loop that survives failures.
"""
module Muster

using Libdl: Libdl

export DistributedRuntimeClient, DistributedRuntimeService, MusterError
export allgather_bytes, allreduce!, barrier, commit!, share, skip!, steps, stop!, veto!

include("library.jl")
include("handle.jl")
include("store.jl")
include("coordination.jl")
include("collectives.jl")
include("work.jl")
include("calls_on_arrays.jl")
include("shared_array.jl")
include("detection.jl")
include("job.jl")
include("replica.jl")

__init__() = atexit(close_at_exit)

end
