#!/bin/bash
# The least that a launcher can do: start RANKS copies of a program, and stop them all when one ends.
#
#   launcher.sh RANKS PROGRAM
for ((rank = 0; rank < $1; rank++)); do
    RANK=$rank stdbuf -oL "$2" &>"shell$rank.log" &
    pids+=($!)
done
wait -n
code=$?
kill "${pids[@]}" 2>/dev/null
wait
exit "$code"
