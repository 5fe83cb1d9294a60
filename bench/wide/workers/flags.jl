const FLAGS = Dict(
    Symbol(name) => value for (name, value) in
    (split(word[3:end], '='; limit=2) for word in ARGS if occursin(r"^--.*=", word))
)

number(name::Symbol) = parse(Int, FLAGS[name])

"The multiples 1 to 251 of `scale`, as `Pattern` in workload.h gives them."
pattern(scale, count, first=0) = Float32[scale * (1 + (first + i) % 251) for i in 0:count-1]
