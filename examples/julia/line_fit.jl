# Fits y = 3x - 1 by gradient descent, and ends on the same bits whichever workers are killed:
#
#   muster run -n 2 --drill kill -- julia --project=julia examples/julia/line_fit.jl 1000000

using Muster

const SAMPLES = 16

# The sample depends on the step and its index alone, so it is the same whoever computes it.
function gradient_at(weights::Vector{Float32}, step::Int, sample::Int)
    x = Float32((step * SAMPLES + sample - 1) * 37 % 201 - 100) / 100
    error = weights[1] * x + weights[2] - (3x - 1)
    return [error * x, error]
end

function fit(total_steps::Int)
    weights, gradient = zeros(Float32, 2), zeros(Float32, 2)
    sum = Muster.ExactSum(length(weights), SAMPLES)
    steps(Muster.Replica((; weights)), total_steps) do step
        empty!(sum)
        for sample in share(step, SAMPLES)
            Muster.add!(sum, gradient_at(weights, step.number, sample))
        end
        allreduce!(step, sum)
        commit!(step) && (weights .-= copyto!(gradient, sum) ./ 1024)
    end
    return weights
end

total_steps = length(ARGS) == 1 ? tryparse(Int, only(ARGS)) : nothing
if isnothing(total_steps)
    println(stderr, "usage: line_fit.jl STEPS")
    exit(2)
end
try
    slope, intercept = fit(total_steps)
    println("slope $slope, intercept $intercept")
catch error
    # This worker was drained, and the others go on.
    error isa MusterError && error.code == :left || rethrow()
end
