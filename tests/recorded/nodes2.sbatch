#!/bin/sh
#SBATCH --job-name=job
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:8
#SBATCH --partition=llmc
#SBATCH --chdir=/project
#SBATCH --output="/project/log_job_runs/${run_id}/.containerrun/slurm.log"
#SBATCH --open-mode=append
#SBATCH --export=ALL
#SBATCH --no-requeue

cd /
exec /venv/bin/python -m containerrun.driver.batch '/project/log_job_runs/${run_id}'
