import pytest

from steadfuse_services.service_registry import SERVICE_NAMES, load_service_class


@pytest.mark.parametrize("name", SERVICE_NAMES)
def test_service_name_resolves_to_class_with_that_role(name):
    assert load_service_class(name).role == name
