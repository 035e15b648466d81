"""The dashboard, as a Gradio tab and as a page of its own, and the routes for other monitoring tools."""
