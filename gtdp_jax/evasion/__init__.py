"""UPSET and ANGRI: generators of perturbations that steer a classifier to a chosen class."""
