#!/bin/bash
# Runs a training command, and requeues the job until the run is over. See docs/slurm.md.
#   sbatch train.sbatch runs/a mpirun spikeguard-train --out runs/a --steps 100000
#
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

max_retries=3 # after crashes, in the whole job

say() { echo "train.sbatch: $*" >&2; }
end() { say "$2"; exit "$1"; }

(($# >= 2)) || end 2 "usage: sbatch train.sbatch RUN_FOLDER COMMAND..."
[[ $SLURM_JOB_ID ]] || end 2 "submit this script with sbatch"
folder=$1
shift
job=$SLURM_JOB_ID
# In an array, one task's plain id stands for all the tasks.
[[ $SLURM_ARRAY_JOB_ID ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

signalled='' passed_on=''
trap 'signalled=yes' USR1 TERM

# Slurm counts every restart. This file has a line for each that was planned, so the others were
# crashes, even those of a node that took this script with it.
planned=$folder/slurm-$job.stops
mkdir -p "$folder" && touch "$planned" || exit 2
crashes=$((${SLURM_RESTART_COUNT:-0} - $(wc -l <"$planned")))
((crashes <= max_retries)) || end 1 "not started, after $crashes crashes"

"$@" &
pid=$!
# This polls, because bash can lose the exit code when a signal interrupts `wait`.
while sleep 0.1; kill -0 "$pid" 2>/dev/null; do
  # Always SIGUSR1, since mpirun answers SIGTERM by killing the ranks. Only once, since a second
  # signal could kill a program that has saved and is on its way out.
  if [[ $signalled && ! $passed_on ]]; then
    passed_on=yes
    kill -USR1 "$pid"
  fi
done
trap '' USR1 TERM
wait "$pid"
code=$?

# A summary from before this start says nothing about it.
summary_says() {
  [[ $folder/summary.json -nt $planned ]] && grep -Eq "\"finished\": *$1" "$folder/summary.json"
}

case $code in
  2 | 126 | 127) end "$code" "bad command or input; not requeued" ;;
  3) end 3 "the guard gave up; not requeued" ;;
esac
if summary_says true; then
  ((code == 128 + $(kill -l USR1))) && code=0 # The signal came after the work was done.
  end "$code" "finished"
fi

read -r state preempt_time < <(squeue --noheader --jobs "$job" --Format State,PreemptTime)
if summary_says false || [[ $code == 0 && $signalled ]]; then
  say "stopped with a checkpoint"
  date >>"$planned"
elif ((code == 0)); then
  end 0 "finished"
elif [[ $preempt_time == [0-9]* ]]; then
  say "preempted; the last checkpoint stands"
  date >>"$planned"
elif ((crashes < max_retries)); then
  say "ended with code $code; crash $((crashes + 1))"
else
  end "$code" "ended with code $code; not requeued, after $((crashes + 1)) crashes"
fi

# scancel sends SIGTERM too, and scontrol would bring the cancelled job back.
[[ $state == RUNNING ]] || end "$code" "the job's state is ${state:-unknown}; left to Slurm"
scontrol requeue "$job" || end 1 "the requeue failed; submit the job again"
end "$code" "requeued"
