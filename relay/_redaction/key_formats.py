"""The formats of services' API keys, which identify a key in any text."""

from typing import NamedTuple


class KeyFormat(NamedTuple):
    service: str
    #: Regular expressions. In `body`, ``B`` is a letter or digit, and ``H`` a hexadecimal digit.
    prefix: str
    body: str
    #: For an example key: its prefix, and the length and character class of the remainder.
    example: tuple[str, int, str]

    @property
    def key_pattern(self) -> bytes:
        """The regular expression for a complete key."""
        body = self.body.replace("B{", "[A-Za-z0-9]{").replace("H{", "[0-9a-f]{")
        return f"(?:{self.prefix}){body}".encode()


_GENERIC_BODY = r"[\w-]{20,}"

KEY_FORMATS = (
    # Many services use this format.
    KeyFormat("OpenAI", "sk-", r"[\w-]{16,}", ("sk-proj-", 64, "B")),
    KeyFormat("Anthropic", "sk-ant-", _GENERIC_BODY, ("sk-ant-api03-", 95, "B")),
    KeyFormat("Google", "AIza", r"[\w-]{30,}", ("AIzaSy", 33, "B")),
    KeyFormat("Google OAuth", r"ya29\.", r"[\w.-]{20,}(?<!\.)", ("ya29.a0", 90, "B")),
    KeyFormat("Google client", "GOCSPX-", _GENERIC_BODY, ("GOCSPX-", 28, "B")),
    KeyFormat("AWS", "A[KS]IA", "[A-Z0-9]{16}", ("AKIA", 16, "U")),
    KeyFormat("Bedrock", "ABSKQmVk|bedrock-api-key-", r"[\w+/-]{40,}=*", ("ABSKQmVk", 120, "B")),
    KeyFormat("NVIDIA", "nvapi-", _GENERIC_BODY, ("nvapi-", 64, "B")),
    KeyFormat("Hugging Face", "hf_", "B{20,}", ("hf_", 34, "B")),
    KeyFormat("Groq", "gsk_", "B{20,}", ("gsk_", 52, "B")),
    KeyFormat("xAI", "xai-", "B{20,}", ("xai-", 80, "B")),
    KeyFormat("Perplexity", "pplx-", "B{32,}", ("pplx-", 48, "B")),
    KeyFormat("Replicate", "r8_", "B{30,}", ("r8_", 37, "B")),
    KeyFormat("Cerebras", "csk-", "B{32,}", ("csk-", 48, "B")),
    KeyFormat("Fireworks", "fw_", "B{20,}", ("fw_", 24, "B")),
    KeyFormat("Together", "tgp_v1_", _GENERIC_BODY, ("tgp_v1_", 43, "B")),
    KeyFormat("Anyscale", "esecret_", "B{20,}", ("esecret_", 26, "B")),
    KeyFormat("Jina", "jina_", r"[\w-]{40,}", ("jina_", 60, "B")),
    KeyFormat("ElevenLabs", "sk_", "H{40,}", ("sk_", 48, "H")),
    KeyFormat("Tavily", "tvly-", _GENERIC_BODY, ("tvly-dev-", 32, "B")),
    KeyFormat("Firecrawl", "fc-", "H{32}", ("fc-", 32, "H")),
    KeyFormat("E2B", "e2b_", "H{40}", ("e2b_", 40, "H")),
    KeyFormat("Apify", "apify_api_", "B{30,}", ("apify_api_", 36, "B")),
    KeyFormat("Pinecone", "pcsk_", _GENERIC_BODY, ("pcsk_", 70, "B")),
    KeyFormat("LangSmith", "lsv2_", r"(?:pt|sk)_\w{32,}", ("lsv2_pt_", 42, "H")),
    KeyFormat("LlamaCloud", "llx-", "B{40,}", ("llx-", 48, "B")),
    KeyFormat("Logfire", "pylf_v", r"\d_[a-z]+_B{30,}", ("pylf_v1_us_", 44, "B")),
    KeyFormat("Wandb", "wandb_v1_", _GENERIC_BODY, ("wandb_v1_", 77, "B")),
    KeyFormat("GitHub", "gh[pousr]_|github_pat_", r"\w{20,}", ("ghp_", 36, "B")),
    KeyFormat("GitLab", "gl(?:pat|ptt|rt|dt|oas)-", _GENERIC_BODY, ("glpat-", 20, "B")),
    KeyFormat("Docker", "dckr_[po]at_", _GENERIC_BODY, ("dckr_pat_", 27, "B")),
    KeyFormat("npm", "npm_", "B{36}", ("npm_", 36, "B")),
    KeyFormat("PyPI", "pypi-Ag", r"[\w-]{50,}", ("pypi-AgEIcHlwaS5vcmc", 150, "B")),
    KeyFormat("RubyGems", "rubygems_", "H{48}", ("rubygems_", 48, "H")),
    KeyFormat("Slack", "xox[a-z]-|xapp-", r"[\w-]{16,}", ("xoxb-1234567890-", 24, "B")),
    KeyFormat("Telegram", r"\d{8,10}:AA", r"[\w-]{30,}", ("1234567890:AA", 33, "B")),
    KeyFormat("Stripe", "[sr]k_(?:live|test)_", "B{16,}", ("sk_live_", 24, "B")),
    KeyFormat("Stripe webhook", "whsec_", "[A-Za-z0-9+/]{24,}=*", ("whsec_", 32, "B")),
    KeyFormat("Square", "sq0(?:atp|csp)-", _GENERIC_BODY, ("sq0atp-", 22, "B")),
    KeyFormat("Shopify", "shp(?:at|ca|pa|ss)_", "H{32}", ("shpat_", 32, "H")),
    KeyFormat(
        "SendGrid", r"SG\.", r"[\w-]{22}\.[\w-]{40,}", ("SG.a1b2c3d4e5f6g7h8i9j0k1.", 43, "B")
    ),
    KeyFormat("Resend", "re_", "B{8}_B{24}", ("re_a1B2c3D4_", 24, "B")),
    KeyFormat("Brevo", "xkeysib-", _GENERIC_BODY, ("xkeysib-", 80, "H")),
    KeyFormat("Supabase", "sb_secret_|sbp_", _GENERIC_BODY, ("sb_secret_", 31, "B")),
    KeyFormat("PlanetScale", "pscale_(?:tkn|pw|oauth)_", _GENERIC_BODY, ("pscale_tkn_", 43, "B")),
    KeyFormat("Databricks", "dapi", r"H{32}(?:-\d)?", ("dapi", 32, "H")),
    KeyFormat("DigitalOcean", "do[opr]_v1_", "H{64}", ("dop_v1_", 64, "H")),
    KeyFormat("Heroku", "HRKU-", _GENERIC_BODY, ("HRKU-", 60, "B")),
    KeyFormat("Netlify", "nfp_", "B{36}", ("nfp_", 36, "B")),
    KeyFormat("Tailscale", "tskey-", _GENERIC_BODY, ("tskey-auth-", 45, "B")),
    KeyFormat("Vault", r"hv[sb]\.", r"[\w-]{24,}", ("hvs.", 90, "B")),
    KeyFormat("Doppler", r"dp\.(?:pt|st|sa|ct)\.", r"(?:[\w-]+\.)?B{40,}", ("dp.pt.", 43, "B")),
    KeyFormat("Pulumi", "pul-", "H{40}", ("pul-", 40, "H")),
    KeyFormat("age", "AGE-SECRET-KEY-1", "[A-Z0-9]{58}", ("AGE-SECRET-KEY-1", 58, "U")),
    KeyFormat("Grafana", "glsa_|glc_eyJ", r"[\w+/]{32,}=*", ("glsa_", 41, "B")),
    KeyFormat("Sentry", "sntry[su]_", r"[\w+/=]{40,}", ("sntryu_", 64, "H")),
    KeyFormat("New Relic", "NRAK-", "[A-Z0-9]{27}", ("NRAK-", 27, "U")),
    KeyFormat("PostHog", "phx_", "B{40,}", ("phx_", 47, "B")),
    KeyFormat("Postman", "PMAK-", _GENERIC_BODY, ("PMAK-", 59, "H")),
    KeyFormat("Linear", "lin_api_", "B{40}", ("lin_api_", 40, "B")),
    KeyFormat("Notion", "ntn_", "B{40,}", ("ntn_", 46, "B")),
    KeyFormat("Figma", "figd_", _GENERIC_BODY, ("figd_", 40, "B")),
    KeyFormat("Atlassian", "AT[AC]TT3", r"[\w=-]{100,}", ("ATATT3", 186, "B")),
    KeyFormat("HubSpot", r"pat-(?:na|eu)\d-", r"[0-9a-f-]{36}", ("pat-na1-", 36, "H")),
)
