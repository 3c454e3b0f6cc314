"""Walking or rolling at a commanded speed."""
