# As store_worker.py.

using Muster

function mean_seconds(call, count)
    foreach(_ -> call(), 0:count÷10)
    return @elapsed(foreach(_ -> call(), 1:count)) / count
end

function main(address, rank)
    client = Muster.DistributedRuntimeClient(address, rank; shutdown_on_destruction=false)
    Muster.connect(client)
    store, barriers = Muster.store(client), Ref(0)
    for line in eachline(stdin)
        operation, size, count = split(line)
        value, calls = rand(UInt8, parse(Int, size)), parse(Int, count)
        if operation == "barrier"
            seconds = mean_seconds(() -> barrier(client, string(barriers[] += 1)), calls)
        else
            store["key"], sets = value, operation == "set-get"
            seconds = mean_seconds(calls) do
                sets && (store["key"] = value)
                fetch(store, "key")
            end
            fetch(store, "key") == value || error("the store gave back another value")
        end
        println("{\"seconds\": $seconds}")
        flush(stdout)
    end
end

main(ARGS[2], parse(Int, ARGS[3]))
