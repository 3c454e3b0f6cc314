"""Policies: conversion into bundles, and batched inference."""
