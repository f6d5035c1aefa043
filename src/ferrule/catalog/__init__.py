"""What the author declared: tools, resources, prompts and views, with their schemas."""

from ferrule.catalog.content import Audio, File, Image, Link, Message, Result
from ferrule.catalog.entry import Entry, Middleware
from ferrule.catalog.handler import Depends, Handler, Injected
from ferrule.catalog.json_values import clean_text
from ferrule.catalog.module import Module
from ferrule.catalog.prompt import Prompt
from ferrule.catalog.registry import Catalog, Lifespan
from ferrule.catalog.resource import Resource
from ferrule.catalog.tool import Tool
from ferrule.catalog.view import UI_EXTENSION, VIEW_MIME_TYPE, View

__all__ = [
    "UI_EXTENSION",
    "VIEW_MIME_TYPE",
    "Audio",
    "Catalog",
    "Depends",
    "Entry",
    "File",
    "Handler",
    "Image",
    "Injected",
    "Lifespan",
    "Link",
    "Message",
    "Middleware",
    "Module",
    "Prompt",
    "Resource",
    "Result",
    "Tool",
    "View",
    "clean_text",
]
