"""The settings of the site, which ``make docs`` builds."""

project = "pyro_msgp"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", project, False
html_static_path, html_css_files = ["_static"], ["site.css"]
myst_heading_anchors = 3
smartquotes = False

# The tutorials are stored with their output, by `make notebooks`.
nb_execution_mode = "off"
nb_merge_streams = True

autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
add_module_names = False
# One entry of a docstring may describe several attributes.
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = False
toc_object_entries_show_parents = "hide"


def setup(app):
    """scikit-learn adds methods to each estimator, which its own manual describes."""

    def is_foreign(app, what, name, member, skip, options):
        return str(getattr(member, "__module__", "")).startswith("sklearn") or None

    app.connect("autodoc-skip-member", is_foreign)
