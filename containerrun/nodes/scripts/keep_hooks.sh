# shellcheck shell=bash
# Is BASH_ENV where a stage's scripts replace PYTHONPATH. Before each command, it puts the hooks' folder back.

# shellcheck source=/dev/null
[ ! -f "${CONTAINERRUN_BASH_ENV-}" ] || . "$CONTAINERRUN_BASH_ENV"
cr_hooks=${BASH_SOURCE[0]%/*}

# cr_keep_hooks COMMAND LAST_WORD: the second is not used, but being last it leaves $_ as it was.
cr_keep_hooks() {
    case :${PYTHONPATH-}: in
        *:"$cr_hooks":*) ;;
        *) export PYTHONPATH=$cr_hooks${PYTHONPATH:+:$PYTHONPATH} ;;
    esac
    # The stand-ins are on the PATH only for a command that needs them, so that `which python` tells the truth.
    case $PATH in *"$cr_hooks/stand-ins:"*) PATH=${PATH//"$cr_hooks/stand-ins:"/} ;; esac
    case " $1" in
        # Under -T, a function's RETURN trap would go off as each function that it calls returns.
        ' trap '*' RETURN'*) set +T ;;
        ' export '*PYTHONPATH=*) ;;
        *' PYTHONPATH='*' '*) PATH=$cr_hooks/stand-ins:$PATH ;;
        # A command that reads the variable, as in `python $PYTHONPATH/train.py`, gets what the script has put there.
        *\$PYTHONPATH* | *\$\{PYTHONPATH*)
            PYTHONPATH=${PYTHONPATH#"$cr_hooks"} PYTHONPATH=${PYTHONPATH#:} PATH=$cr_hooks/stand-ins:$PATH ;;
        *' sh '*) PATH=$cr_hooks/stand-ins:$PATH ;;
    esac
}

# shellcheck disable=SC2016 # it is expanded before each command
cr_before_command='{ cr_keep_hooks "$BASH_COMMAND" "$_"; } 2>/dev/null'
set -T
# shellcheck disable=SC2064
trap "$cr_before_command" DEBUG
