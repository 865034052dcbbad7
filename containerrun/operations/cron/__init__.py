"""Schedules runs with cron, and keeps track of the nights on which nothing started."""
