import perturbax as px


def test_initialize_can_be_imported_from_runtime():
    from perturbax.runtime import initialize

    assert initialize is px.initialize
