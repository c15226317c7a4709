from flux_model import sinusoids  # noqa
