"""Compares each request with earlier ones, and gives each miss's cause, place and fix."""

from reprefix.diagnosis.causes import TITLES, Cause, Miss
from reprefix.diagnosis.diagnoser import Diagnoser, Diagnosis, diagnose
from reprefix.diagnosis.observation import Observation

__all__ = ["TITLES", "Cause", "Diagnoser", "Diagnosis", "Miss", "Observation", "diagnose"]
