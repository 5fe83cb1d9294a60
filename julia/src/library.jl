# Loads libmuster, and makes its calls.

const LIBRARY = Ref(C_NULL)

# An InterruptException must not unwind through the library, so Ctrl-C is held back during a call
# and let in only here.
function poll_interrupt()::Cint
    try
        Base.reenable_sigint(GC.safepoint)
        return 0
    catch
        return 1
    end
end

function load_library()
    chosen = strip(get(ENV, "MUSTER_LIBRARY", ""))
    in_checkout = joinpath(@__DIR__, "..", "..", "build", "lib", "libmuster.so.1")
    paths = isempty(chosen) ? [in_checkout, "libmuster.so.1"] : [String(chosen)]
    path = something(findfirst(isfile, paths), lastindex(paths))
    library = try
        Libdl.dlopen(paths[path])
    catch cause
        error("cannot load libmuster: install it with `make install`, or set MUSTER_LIBRARY to " *
              "its path ($(sprint(showerror, cause)))")
    end
    check = @cfunction(poll_interrupt, Cint, ())
    @ccall $(Libdl.dlsym(library, :muster_set_interrupt_check))(check::Ptr{Cvoid})::Cvoid
    return library
end

function symbol(name::Symbol)
    LIBRARY[] == C_NULL && (LIBRARY[] = load_library())
    return Libdl.dlsym(LIBRARY[], name)
end

"`found` keeps it for the next call."
function symbol(name::Symbol, found::Ref{Ptr{Cvoid}})
    found[] == C_NULL && (found[] = symbol(name))
    return found[]
end

"`@direct name(argument::Type...)::Result` calls a function of muster.h that does not wait."
macro direct(call)
    return esc(foreign_call(call, ()))
end

"`@checked name(argument::Type...)` calls one that returns a muster_code, and throws its error."
macro checked(call)
    # Otherwise a wait here would hold up the garbage collector, and so every other thread.
    options = VERSION >= v"1.12" ? (:(gc_safe = true),) : ()
    checked = :(check_code($(foreign_call(:($call::Cint), options))))
    return esc(:(Base.disable_sigint(() -> $checked)))
end

function foreign_call(typed_call::Expr, options::Tuple)
    call, result = typed_call.args
    pointer = gensym(:pointer)
    by_pointer = Expr(:call, Expr(:$, pointer), call.args[2:end]...)
    ccall_macro = Expr(:macrocall, Symbol("@ccall"), nothing, options..., :($by_pointer::$result))
    return :(let $pointer = symbol($(QuoteNode(call.args[1])), $(Ref(C_NULL)))
        $ccall_macro
    end)
end

const CODES = Dict{Cint,Symbol}(
    1 => :cancelled, 3 => :invalid_argument, 4 => :deadline_exceeded, 5 => :not_found,
    6 => :already_exists, 7 => :permission_denied, 8 => :resource_exhausted,
    9 => :failed_precondition, 10 => :aborted, 11 => :out_of_range, 12 => :unimplemented,
    13 => :internal, 14 => :unavailable, 15 => :data_loss, 16 => :unauthenticated,
    100 => :job_finished, 101 => :interrupted, 102 => :left,
)

"""
A failure. `code` is a symbol such as `:deadline_exceeded`, `:unavailable` or `:job_finished`, and
`rank` is the rank that a collective blames, or `nothing`.
"""
struct MusterError <: Exception
    code::Symbol
    message::String
    rank::Union{Nothing,Int}
end

MusterError(message::AbstractString) = MusterError(:failed_precondition, message, nothing)

Base.showerror(io::IO, error::MusterError) = print(io, "MusterError: ", error.message)

check_code(number::Cint) = number == 0 ? nothing : throw_error(number)

@noinline function throw_error(number::Cint)
    code = get(CODES, number, :unknown)
    code == :interrupted && throw(InterruptException())
    message = unsafe_string(@direct muster_error_message()::Cstring)
    rank = @direct muster_error_rank()::Int32
    throw(MusterError(code, message, rank < 0 ? nothing : rank))
end

"Calls `make` with the place for a muster_list, and returns copies of its items."
function items_of(make)::Vector{Vector{UInt8}}
    list = Ref(C_NULL)
    make(list)
    try
        return map(1:@direct(muster_list_count(list[]::Ptr{Cvoid})::Csize_t)) do i
            size = Ref{Csize_t}()
            item = @direct muster_list_item(
                list[]::Ptr{Cvoid}, (i - 1)::Csize_t, size::Ref{Csize_t}
            )::Ptr{UInt8}
            copy(unsafe_wrap(Array, item, size[]))
        end
    finally
        @direct muster_list_free(list[]::Ptr{Cvoid})::Cvoid
    end
end

"""
Calls `use` with an options struct of type `T`. It has the library's defaults, except for those of
`fields` that are not `nothing`.
"""
function with_options(use::F, ::Type{T}, init::Symbol; fields...) where {F,T}
    options = T()
    @ccall $(symbol(init))(options::Ref{T}, sizeof(T)::Csize_t)::Cvoid
    texts = set_fields!(options, values(fields))
    return GC.@preserve texts use(options)
end

"Returns the strings that `options` then points to."
Base.@nospecializeinfer function set_fields!(@nospecialize(options), @nospecialize(fields))
    texts = String[]
    for number in 1:nfields(fields)
        value = getfield(fields, number)
        if value isa AbstractString
            value = Base.unsafe_convert(Cstring, last(push!(texts, String(value))))
        end
        isnothing(value) || setproperty!(options, fieldname(typeof(fields), number)::Symbol, value)
    end
    return texts
end

function choice(name::String, value::Symbol, choices::Tuple)::Int32
    for number in 1:length(choices)
        choices[number] === value && return number - 1
    end
    throw(ArgumentError("$name is $(repr(value)); use $(join(repr.(choices), ", ", " or "))"))
end

const Bytes = Union{AbstractString,AbstractVector{UInt8}}

bytes_of(text::AbstractString) = Vector{UInt8}(codeunits(String(text)))
bytes_of(bytes::AbstractVector{UInt8}) = convert(Vector{UInt8}, bytes)
