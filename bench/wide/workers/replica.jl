# As replica.cc. The time until the first step includes what Julia compiles for it.

using Muster

include("flags.jl")

resident(kind) = 1024 * parse(Int, match(kind * r":\s*(\d+)", read("/proc/self/status", String))[1])

function train(state, holds, times, gradient)
    hash_interval = number(Symbol("hash-interval"))
    replica = Muster.Replica(state; initial_step=Int(holds), hash_interval, heal_in_background=false)
    steps(replica, number(:steps)) do step
        push!(times, time())
        allreduce!(step, gradient)
        commit!(step) || error("a step did not commit")
    end
    return close(replica)
end

Muster.initialize()
holds, right = Muster.process_id() < number(:holders), pattern(1, number(:count))
state = Dict("$each" => (holds ? 1 : -1) .* right for each in 1:number(:arrays))
before, times = resident("VmRSS"), Float64[]
barrier("ready"; timeout=60)
began = time()
train(state, holds, times, zeros(Float32, 4))
ended, extra = time(), resident("VmHWM") - before

all(==(right), values(state)) || error("the state is wrong")
usual = sort(diff(times))[(length(times)+1)÷2]
print("""{"rank":$(Muster.process_id()),"first":$(times[1] - began),"step":$usual,\
         "last":$(ended - times[end]),"extra":$extra}\n""")
