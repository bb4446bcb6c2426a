"""Executes, replicates and logs operator actions, so that none is lost or applied twice."""
