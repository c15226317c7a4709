"""All that makes the paper a tool. Each folder imports only those before it: pictures, models, restore, training,
evaluation, cli.
"""
