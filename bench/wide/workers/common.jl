# What the workers in Julia share.

const FLAGS = Dict(
    Symbol(name) => value for (name, value) in
    (split(word[3:end], '='; limit=2) for word in ARGS if occursin(r"^--.*=", word))
)

number(name::Symbol) = parse(Int, FLAGS[name])

"The multiples 1 to 251 of `scale`, as `Pattern` in workload.h gives them."
pattern(scale, count, first=0) = Float32[scale * (1 + (first + i) % 251) for i in 0:count-1]

function bind_to_processor(rank, ranks)
    allowed = Ref{UInt128}()
    @ccall(sched_getaffinity(0::Cint, 16::Csize_t, allowed::Ref{UInt128})::Cint) == 0 || return
    cores = filter(core -> isodd(allowed[] >> core), 0:127)
    length(cores) < ranks && return
    allowed[] = UInt128(1) << cores[rank+1]
    @ccall sched_setaffinity(0::Cint, 16::Csize_t, allowed::Ref{UInt128})::Cint
end
