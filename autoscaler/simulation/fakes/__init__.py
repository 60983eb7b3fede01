"""Simulated processes, network and disk around the production controller and manager."""
