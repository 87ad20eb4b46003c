# Makes a table of pairs of runs. Each line is
#
#   transport bytes pattern line-before our-mean our-p99 their-mean their-p99 line-after
#
# in microseconds. The file `points` gets the medians on shared memory, for plot.awk.

function add(series, value,    at) {
    for (at = ++count[series]; at > 1 && sorted[series, at - 1] > value; at--) sorted[series, at] = sorted[series, at - 1]
    sorted[series, at] = value
}
function median(series,    n) {
    n = count[series]
    return (sorted[series, int((n + 1) / 2)] + sorted[series, int(n / 2) + 1]) / 2
}
function ratio(series) { return count[series] ? sprintf("%.2f", median(series)) : "-" }
# Times of near and of far cores would not make one curve.
function near(series) { return median(count[series " near"] ? series " near" : series) }
function time(series,    value) { value = near(series); return sprintf(value < 10 ? "%.2g" : "%.0f", value) }
function size(bytes) { return bytes < 1024 ? bytes " B" : bytes < 1048576 ? bytes / 1024 " KiB" : bytes / 1048576 " MiB" }

BEGIN { NEAR = 0.15 }

{
    row = $1 " " $2
    if (!(row in seen)) rows[seen[row] = ++row_count] = row
    cell = row " " $3
    add(cell " ours", $5 + 0); add(cell " p99", $6 + 0); add(cell " theirs", $7 + 0); add(cell " all", $5 / $7)
    if ($4 < NEAR && $9 < NEAR) { add(cell " ours near", $5 + 0); add(cell " p99 near", $6 + 0); add(cell " theirs near", $7 + 0) }
    if (($4 < NEAR) == ($9 < NEAR)) add(cell ($4 < NEAR ? " near" : " far"), $5 / $7)
}

END {
    split("pingpong stream exchange", patterns, " ")
    print "\n| Message | Ping-pong, µs (p99) | To UCX | Stream, µs (p99) | To UCX | Exchange, µs (p99) | To UCX |\n|---|---|---|---|---|---|---|"
    for (i = 1; i <= row_count; i++) {
        split(row = rows[i], part, " ")
        printf "| %s, %s |", part[1] == "allocated" ? "shm, `VipxAllocMem`" : part[1], size(part[2])
        for (p = 1; p <= 3; p++) {
            cell = row " " patterns[p]
            printf " %s (%s) | **%s** |", time(cell " ours"), time(cell " p99"),
                (part[1] == "shm" && part[2] <= 4096 ? ratio(cell " near") " / " ratio(cell " far") : ratio(cell " all"))
        }
        print ""
        if (part[1] == "shm") {
            print part[2], near(row " pingpong ours"), near(row " pingpong theirs"),
                part[2] / near(row " stream ours") / 1000, part[2] / near(row " stream theirs") / 1000 > points
        }
    }
}
