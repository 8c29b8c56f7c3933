"""The API's routes, in one module for each resource.

A route's `name` determines its OpenAPI operation id, which generated clients depend on.
"""
