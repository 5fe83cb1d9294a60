"""
Recognizes a launcher. To add one, give a subtype methods of [`is_env_present`](@ref),
`get_coordinator_address(detector, timeout_in_seconds)`, `get_process_count`, `get_process_id` and
perhaps `get_local_process_id`. Then put it in [`DETECTORS`](@ref), or pass it to
[`initialize`](@ref).
"""
abstract type AbstractClusterEnvDetector end

"Whether this launcher started the process."
is_env_present(::AbstractClusterEnvDetector) = false

function get_coordinator_address end
function get_process_count end
function get_process_id end
get_local_process_id(::AbstractClusterEnvDetector) = nothing

"One of the library's own, by its name there."
struct BuiltInDetector{name} <: AbstractClusterEnvDetector end

const MusterEnvDetector = BuiltInDetector{:muster}
const TorchrunEnvDetector = BuiltInDetector{:torchrun}
const OpenMPIEnvDetector = BuiltInDetector{:openmpi}
const MPIEnvDetector = BuiltInDetector{:mpich}
const SlurmEnvDetector = BuiltInDetector{:slurm}
const PALSEnvDetector = BuiltInDetector{:pals}
const TPUEnvDetector = BuiltInDetector{:tpu}
const KubernetesEnvDetector = BuiltInDetector{:kubernetes}

# Reactant.jl tells these apart.
const OpenMPIORTEEnvDetector = OpenMPIEnvDetector
const OpenMPIPMIXEnvDetector = OpenMPIEnvDetector
const GceTPUCluster = TPUEnvDetector
const GkeTPUCluster = TPUEnvDetector

"The detectors that are tried, in order. A launcher comes before those that it can run inside."
const DETECTORS = AbstractClusterEnvDetector[
    MusterEnvDetector(), TorchrunEnvDetector(), OpenMPIEnvDetector(), MPIEnvDetector(),
    SlurmEnvDetector(), TPUEnvDetector(), KubernetesEnvDetector(), PALSEnvDetector(),
]

mutable struct JobOptions
    struct_size::Csize_t
    coordinator::Cstring
    token::Cstring
    launcher::Cstring
    bind_address::Cstring
    rank::Int32
    world_size::Int32
    local_rank::Int32
    hosting::Int32
    initialization_timeout::Cdouble
    shutdown_timeout::Cdouble
    heartbeat_timeout::Cdouble
    recoverable::Int64
    JobOptions() = new()
end

mutable struct Placement
    struct_size::Csize_t
    rank::Int32
    world_size::Int32
    local_rank::Int32
    hosts_coordinator::Int32
    launcher::NTuple{32,UInt8}
    coordinator::NTuple{320,UInt8}
    Placement() = new(sizeof(Placement))
end

text_of(field::NTuple{N,UInt8}) where {N} = String(collect(Iterators.takewhile(!iszero, field)))

launcher_name(::BuiltInDetector{name}) where {name} = String(name)

function matching_launchers()
    return String.(items_of(out -> @checked muster_matching_launchers(out::Ref{Ptr{Cvoid}})))
end

function placement_by(detector::BuiltInDetector)
    placement = Placement()
    with_options(JobOptions, :muster_job_options_init; launcher=launcher_name(detector)) do options
        @checked muster_detect(options::Ref{JobOptions}, placement::Ref{Placement})
    end
    return placement
end

is_env_present(detector::BuiltInDetector) = launcher_name(detector) in matching_launchers()
get_process_count(detector::BuiltInDetector) = Int(placement_by(detector).world_size)
get_process_id(detector::BuiltInDetector) = Int(placement_by(detector).rank)
get_local_process_id(detector::BuiltInDetector) = Int(placement_by(detector).local_rank)

function get_coordinator_address(detector::BuiltInDetector, ::Real=300)
    address = text_of(placement_by(detector).coordinator)
    return isempty(address) ? nothing : address
end

# JAX's names for them.
const LAUNCHER_ALIASES = Dict("deactivate" => "none", "ompi" => "openmpi", "k8s" => "kubernetes")

"Completes `given`, the fields of a JobOptions that the program has set, by a detection method."
function apply_detection(name::Union{AbstractString,Symbol}, given::NamedTuple, ::Real)
    launcher = lowercase(strip(String(name)))
    return (; given..., launcher=get(LAUNCHER_ALIASES, launcher, launcher))
end

function apply_detection(detectors::Union{AbstractVector,Tuple}, given::NamedTuple, timeout::Real)
    found = findfirst(is_env_present, detectors)
    isnothing(found) || return apply_detection(detectors[found], given, timeout)
    # Left to itself, the library also warns of a Slurm allocation that has no step.
    return isempty(matching_launchers()) ? given : apply_detection("none", given, timeout)
end

apply_detection(detector::BuiltInDetector, given::NamedTuple, timeout::Real) =
    apply_detection(launcher_name(detector), given, timeout)

function apply_detection(detector::AbstractClusterEnvDetector, given::NamedTuple, timeout::Real)
    is_env_present(detector) || throw(ArgumentError("$detector did not start this process"))
    return (
        launcher="none",
        coordinator=@something(
            given.coordinator, Some(get_coordinator_address(detector, timeout))
        ),
        rank=@something(given.rank, get_process_id(detector)),
        world_size=@something(given.world_size, get_process_count(detector)),
        local_rank=get_local_process_id(detector),
    )
end
