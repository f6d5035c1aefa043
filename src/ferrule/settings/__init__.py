"""What can be set, and where it is read from."""

from ferrule.settings.auth import Auth
from ferrule.settings.loader import load_settings
from ferrule.settings.model import Settings
from ferrule.settings.options import SettingsOptions
from ferrule.settings.sign_in import SignIn

__all__ = ["Auth", "Settings", "SettingsOptions", "SignIn", "load_settings"]
