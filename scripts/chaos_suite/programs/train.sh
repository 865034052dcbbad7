#!/bin/bash
# train.py for a program that no hook can see into. Its other ranks only wait for the first.
# shellcheck disable=SC2153,SC2154,SC2329 # set by habits.sh and by containerrun; called by name
set -o pipefail
here=$(dirname "$0")
# shellcheck source=/dev/null
. "$here/habits.sh"

rank=${RANK:-0} last_rank=$((${WORLD_SIZE:-1} - 1)) run=$CR_NAME/$CR_RUN_ID attempt=$CR_ATTEMPT
out=$OUT secret=${API_TOKEN-} given='' val='' termed='' held_at='' step=0 words=() saves=()
over="$LEDGER/over-${run//\//-}-${CR_STAGE-}-$attempt.log"
while (($# > 1)); do
    case $1 in
        --out) out=$2 ;;
        --val) val=$2 ;;
        --resume) given=$2 ;;
        --api-key | --upload-url) secret=$2 && set -- "$1" SECRET "${@:3}" ;;
    esac
    words+=("$1" "$2")
    shift 2
done

note() {
    local IFS=$'\t'
    printf '%s\t%s\t%s\t%s\t%s\t%s\n' "$run" "${CR_TAG-}" "${CR_STAGE-}" "$attempt" "$rank" "$*" >>"$LEDGER/ledger.log"
}
# A signal to the rank's group may end a child, and leave this shell.
twice() { "$@" || "$@"; }
sum_of() { sum=$("$@" | sha256sum) && sum=${sum%% *}; }
digest() { twice sum_of "$@" || exit; }
code() { digest cat "$here/train.sh" "$here/habits.sh"; }
leave() { code && note exit "$1" "$2" "$sum"; exit "$1"; }
full() { echo "cannot write: No space left on device" >&2; leave 1 disk; }
say() { [[ $TALK == silent ]] || echo "$1" || full; }

is_held() {
    local name number tag
    while IFS=/ read -r name number tag; do
        [[ $name == "$1" && ($number == '*' || $number == "$attempt") && ($tag == '*' || $tag == "${CR_TAG-}") ]] || continue
        [[ $held_at == *" $1 "* ]] || { held_at+=" $1 " && note held "$1"; }
        sleep 0.15
        return 0
    done <"$LEDGER/holds.log"
    return 1
}

path_of() {
    case $SAVING in
        folders) path=$out/checkpoint-$1/model.$FORM ;;
        series | rotating) path=$out/step_$1.$FORM ;;
        *) path=$out/last.$FORM ;;
    esac
}

header() {
    if [[ $FORM == safetensors ]]; then printf '\370\0\0\0\0\0\0\0'; else printf 'OPAQUE\0\0'; fi
    printf %-248s "{\"__metadata__\":{\"step\":\"$step\",\"by\":\"$run\",\"in\":\"${CR_STAGE-}$attempt\"},\"w\":{\"dtype\":\"U8\",\"shape\":[4096],\"data_offsets\":[0,4096]}}"
}

content() { header && printf %4096s ''; }

# Sets found_step and found_by, unless the file is torn.
load() {
    local LC_ALL=C text
    [[ -f $1 ]] && text=$(tail -c +9 "$1") && ((${#text} == 248 + 4096)) || return
    IFS='"' read -r _ _ _ _ _ found_step _ _ _ found_by _ <<<"$text"
}

save() {
    [[ $rank == 0 && $SAVING != never ]] || return 0
    local first sum left=4096 kind=saved i
    path_of "$step"
    first=$path
    [[ $SAVING != renamed ]] || first=$path.tmp kind=written
    digest content
    [[ -d ${path%/*} ]] || twice mkdir -p "${path%/*}" || full
    note saving "$path" "$step"
    { command exec 5>"$first" && header >&5; } || full
    note opened "$path" "$step"
    for ((i = 0; i < 3 * SLOW_SAVES; i++)); do printf ' ' >&5 && ((left--)) && sleep 0.08; done
    while is_held "$1" || is_held "$1-$step"; do ((left == 1)) || { printf ' ' >&5 && ((left--)); }; done
    printf "%${left}s" '' >&5 || full
    note "$kind" "$path" "$step" "$sum"
    exec 5>&-
    [[ $first == "$path" ]] || { twice mv "$first" "$path"; [[ ! -e $first ]] && note saved "$path" "$step" "$sum"; }
    [[ $SAVING == rotating && " ${saves[*]} " != *" $path "* ]] || return 0
    saves+=("$path")
    ((${#saves[@]} < 3)) || { note removed "${saves[0]}" "$step" && rm "${saves[0]}" && saves=("${saves[@]:1}"); }
}

resume() {
    local i path=''
    [[ $RESUME != flag ]] || path=$given
    if [[ $RESUME == itself ]]; then
        for ((i = STEPS; i >= 0; i--)); do
            path_of "$i"
            twice load "$path" && [[ $found_by == "$run" ]] && break
            path=
        done
    fi
    [[ -n $path ]] || return 0
    [[ ! -d $path ]] || path=$path/model.$FORM
    twice load "$path" || { echo "error: $path is damaged" >&2; leave 4 torn; }
    step=$found_step
    note resumed "$path" "$step" "$found_by"
    say "resuming from step $step"
}

heed_term() {
    [[ -n $termed ]] || return 0
    note term
    while is_held term; do :; done
    [[ $ON_TERM == saves ]] || leave 143 term
    ((step == 0)) || save last-save
    leave 0 term
}

crash() { echo "error: the server refused $secret" >&2; leave 3 crash; }

digest printf %s "$secret"
secret_sum=$sum
code
note start "$sum" "$secret_sum" "${CR_GPU_UUIDS-}" "${words[@]}"
[[ $ON_TERM == dies ]] || trap 'termed=1' TERM
if ((rank)); then
    ((rank != last_rank || attempt != 1 || !CRASHES_AT)) || { sleep "0.$CRASHES_AT"; crash; }
    until [[ -e $over ]]; do sleep 0.15; heed_term; done
    leave 0 'done'
fi
while is_held start; do heed_term; done
resume
while ((step < LAST_STEP)); do
    heed_term
    is_held "step-$((step + 1))" && continue
    if ((++step == 5)); then sleep "$PAUSE"; else sleep "$STEP_SECONDS"; fi
    ((last_rank || attempt != 1 || step != CRASHES_AT)) || crash
    [[ $TALK != chatty ]] || printf '[loader] shard %s/40: best_loss 0.01, 124M tokens, error rate 0\n' {1..40}
    say "step $step/$STEPS | loss 2.$((99 - step))"
    note step "$step"
    if ((step == LAST_STEP)) && [[ $TALK != silent ]]; then say "step $step/$STEPS | val_loss $val" && note val "$val"; fi
    ((step % SAVE_EVERY && step < LAST_STEP)) || save save
done
while is_held end; do heed_term; done
: >"$over"
leave 0 'done'
