#!/bin/sh
#SBATCH --job-name=job
#SBATCH --nodes=64
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=96
#SBATCH --partition=gpu
#SBATCH --account=lab
#SBATCH --qos=high
#SBATCH --time=2160
#SBATCH --mem=512G
#SBATCH --constraint="a100|h100"
#SBATCH --chdir=/project
#SBATCH --output="/project/log_job_runs/${run_id}/.containerrun/slurm.log"
#SBATCH --open-mode=append
#SBATCH --export=ALL
#SBATCH --requeue
#SBATCH --gres=gpu:a100:8
#SBATCH --exclusive
#SBATCH --exclude="node[3-4]"
#SBATCH --comment="it's \"#1\" \\ $HOME"

cd /
exec /venv/bin/python -m containerrun.driver.batch '/project/log_job_runs/${run_id}'
