# As exact_sum.cc.

using Muster

include("flags.jl")

function add_up!(total, sum, term, terms)
    empty!(sum)
    for _ in 1:terms
        Muster.add!(sum, term)
    end
    return copyto!(total, sum)
end

function main(count, terms, repeats)
    term, total, sum = pattern(1, count), zeros(Float32, count), Muster.ExactSum(count, terms)
    add_up!(total, sum, term, terms)
    seconds = @elapsed for _ in 1:repeats
        add_up!(total, sum, term, terms)
    end
    total == terms .* term || error("the sum is wrong")
    return println(seconds / repeats)
end

main(number(:count), number(:terms), number(:repeats))
