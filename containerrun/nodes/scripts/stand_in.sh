#!/bin/sh
# Stands for a program that a script starts with a PYTHONPATH of its own, and adds the hooks' folder to that.
folder=${0%/*} rest=":$PATH:"
while case $rest in *":$folder:"*) ;; *) false ;; esac do rest=${rest%%":$folder:"*}:${rest#*":$folder:"}; done
rest=${rest#:}
PATH=${rest%:}
case :${PYTHONPATH-}: in
    *:"${folder%/*}":*) ;;
    *) export PYTHONPATH="${folder%/*}${PYTHONPATH:+:$PYTHONPATH}" ;;
esac
exec "${0##*/}" "$@"
