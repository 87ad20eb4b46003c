# Draws lines of "bytes our-latency their-latency our-bandwidth their-bandwidth" as an SVG file.

function x(bytes) { return left + (log(bytes) / log(2) - 3) / 17 * 330 }
function y(value) { return 270 - (is_log ? log(value / low) / log(high / low) : value / high) * 220 }
function text(at_x, at_y, anchor, words, colour) {
    printf "<text x='%.1f' y='%.1f' text-anchor='%s' fill='%s'>%s</text>\n", at_x, at_y, anchor, colour, words
}

function panel(title, column, ticks,    count, tick, i, series, points) {
    count = split(ticks, tick, " ")
    low = tick[1]
    high = tick[count]
    text(left + 165, 25, "middle", title, "#222")
    for (i = 1; i <= count; i++) {
        printf "<path d='M%d %.1fh330' stroke='#ddd'/>\n", left, y(tick[i])
        text(left - 6, y(tick[i]) + 4, "end", tick[i], "#555")
    }
    for (i = split("8 256 4096 65536 1048576", tick, " "); i > 0; i--) {
        text(x(tick[i]), 288, "middle", tick[i] < 1024 ? tick[i] " B" : tick[i] < 1048576 ? tick[i] / 1024 " KiB" : "1 MiB", "#555")
    }
    for (series = 0; series < 2; series++) {
        points = ""
        for (i = 1; i <= NR; i++) points = points sprintf("%.1f,%.1f ", x(cell[i, 1]), y(cell[i, column + series]))
        printf "<polyline points='%s' fill='none' stroke-width='2' stroke='%s'/>\n", points, series ? "#d55e00" : "#0072b2"
        text(left + 10, 68 + 16 * series, "start", series ? "UCX" : "vipl", series ? "#d55e00" : "#0072b2")
    }
}

{
    for (field = 1; field <= NF; field++) cell[NR, field] = $field
    if ($4 > most) most = $4
    if ($5 > most) most = $5
}

END {
    print "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 820 305' font-family='sans-serif' font-size='13'>"
    print "<rect width='820' height='305' fill='#fff'/>"
    left = 50; is_log = 1
    panel("Shared memory: ping-pong, µs one way", 2, "0.1 1 10 100 1000")
    left = 460; is_log = 0; step = 2 * int(most / 8 + 1)
    panel("Shared memory: stream, GB/s", 4, 0 " " step " " 2 * step " " 3 * step " " 4 * step)
    print "</svg>"
}
