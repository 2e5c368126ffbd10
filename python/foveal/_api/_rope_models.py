"""How each model of transformers applies RoPE, where its config does not say.

tests/python/test_rope_models.py checks this table against the models' code.
"""

import sys
from collections.abc import Callable, Sequence

# Each key lists traits, and its value the model types that have them. A usual model rotates NeoX pairs of whole heads.
# A trait that is spelled as a config's setting means that the model reads that setting.
_MODELS = {
    "usual": """
        arcee aria_text bitnet chameleon cohere_asr_v2_encoder csm csm_depth_decoder_model dbrx deepseek_ocr2_encoder
        deepseek_ocr2_text diffllama doge dots1 emu3_text_model esmc eurobert evolla exaone falcon falcon_h1 flex_olmo
        gradium_phonon_tts granite granite4_vision_text granite_docling_text granitemoe granitemoehybrid
        granitemoeshared gte hyperclovax idefics jais2 jetmoe jina_embeddings_v3 kyutai_speech_to_text lasr_encoder lfm2
        lfm2_moe llama mimi mimi_decoder mimi_encoder minimax ministral mistral mixtral mllama_text_model moshi
        nomic_bert olmo olmo2 olmo_hybrid olmoe pocket_tts pocket_tts_audio_tokenizer pocket_tts_audio_tokenizer_decoder
        pocket_tts_audio_tokenizer_encoder qwen2 qwen2_moe qwen3_moe starcoder2 unlimited_ocr_text voxtral_realtime_text
        zamba2""",
    # Pairs and channels.
    "gptj": """
        blt_global_transformer blt_local_decoder blt_local_encoder blt_patcher codegen cohere cohere2 cohere2_moe
        deepseek_v4 edgetam_video ergo ernie4_5 ernie4_5_moe ernie4_5_vl_moe_text glm glm4 glm4v_text glm_ocr_text gptj
        helium inkling2_vision llama4_text moonshine moonshine_streaming openai_privacy_filter pe_audio_encoder
        pe_audio_video_encoder pe_video_encoder roformer sam2_video sam3_tracker_video sam3_vit_model""",
    "latent": "minicpm3",  # latent attention rotates qk_rope_head_dim channels, after qk_nope_head_dim others
    "latent, gptj": """
        axk2 bailing_hybrid deepseek_v2 deepseek_v32 dots3_note_text glm_moe_dsa hy_v4 hy_v4_vl_text longcat_flash""",
    "latent, gptj, rope_interleave": "axk1 deepseek_v3 glm4_moe_lite mistral4 sarvam_mla youtu",
    "last channels": "deepseek_v4",
    "clockwise": "nanochat",
    "partial_rotary_factor": """
        cohere_asr_v2_decoder diffusion_gemma_text glm4v_text glm_image_text glm_ocr_text gpt_neox_japanese laguna
        mellum minimax_m2 minimax_m3_vl_text nemotron3_diarization_audio param2moe phi3 phi4_multimodal qwen4_exp_text
        qwen4_moe_text qwen4_text sarvam_moe solar_open step3p5 zaya""",
    "rotary_dim": "codegen gptj minimax_m2",
    "rotary_pct": "gpt_neox gpt_neox_japanese",  # and rotary_emb_base
    # Frequencies.
    "fixed theta, never scaled": "codegen gptj roformer",
    "never scaled": "ernie4_5_vl_moe_text esm recurrent_gemma",
    "alpha": "hunyuan_v1_dense hunyuan_v1_moe",
    "short_mscale": "phimoe",
    "phi3": "phi3 phi4_multimodal",  # "yarn" means longrope
    # Layers. A model "by layer type" has RoPE parameters for each type.
    "by layer type": """
        beam cohere_compass_text deepseek_v4 dory dots3_note_text ergo laguna lfm3 liquid_codec_decoder
        liquid_codec_encoder mellum mimo_v2_flash modernbert modernbert-decoder neomme step3p5 ultrabert zaya""",
    "by layer type, scales full layers": "olmo3",  # the older rope_scaling applies only to full_attention layers
    "by layer type, scales full layers, rope_local_base_freq": """
        gemma3_text gemma3n_text t5gemma2_decoder t5gemma2_text""",
    "by layer type, global_head_dim": "diffusion_gemma_text embedding_gemma2_text gemma4_text gemma4_unified_text",
    "rope_scaling_layers": "molmo2_text",
    "sliding only": "afmoe cohere2 cohere2_moe flint kolibri1_1 lara_mini",  # their other layers have no RoPE
    "sliding only if windowed": "exaone4 exaone_moe kolibri1",
    "no_rope_layers, needs layer list": "llama4_text smollm3",
    "layer_rope_theta, needs layer list": "muse_glimmer_text muse_spark_text",  # a theta of 0 means no RoPE
    "layer_rope_theta, theta by layer": "granite_swa granitemoe_swa",
    # M-RoPE and vision: the order of the axes, as a key of AXES, and the default mrope_section.
    "mrope_section, contiguous, 16 24 24": """
        paddleocr_vl_text qwen2_5_omni_talker qwen2_5_omni_text qwen2_5_vl_text qwen2_vl_text""",
    "mrope_section, contiguous, 8 12 12": "glm4v_moe_text glm4v_text glm_image_text glm_ocr_text",
    "mrope_section, interleaved, 24 20 20": """
        cohere_compass_text cosmos3_edge_text qwen3_omni_moe_talker_text qwen3_omni_moe_text qwen3_vl_moe_text
        qwen3_vl_text""",
    "mrope_section, interleaved, 12 10 10": "hy_v4_vl_text",
    "mrope_section, interleaved, 11 11 10": "qwen3_5_moe_text qwen3_5_text qwen4_exp_text qwen4_moe_text qwen4_text",
    "mrope_section, time last, 22 22 20": "ernie4_5_vl_moe_text",
    "alternating": "neomme",
    "vision, never scaled, contiguous": """
        cohere_compass_vision dots3_note_vision_encoder edgetam_video ernie4_5_vl_moe_vision exaone4_5_vision
        glm4v_moe_vision glm4v_vision glm5_next_vision glm_ocr_vision lfm3_vl_vision llava_onevision1_5_vision
        minimax_m3_vl_vision mlcd_vision_model muse_glimmer_vision muse_spark_vision ovis2_5_vision paddleocr_vl_vision
        pixtral qwen2_5_omni_vision_encoder qwen2_5_vl_vision qwen2_vl_vision qwen3_5_moe_vision qwen3_5_vision
        qwen3_omni_moe_vision_encoder qwen3_vl_moe_vision qwen3_vl_vision qwen4_exp_vision qwen4_moe_vision qwen4_vision
        sam2_video sam3_tracker_video sam3_vit_model video_llama_3_vision""",
    "vision, never scaled, columns first": "inkling2_vision step3p5_vision",
    "vision, never scaled, alternating columns first": "kimi_k25_vision",
    "three axes": "minimax_m3_vl_vision",
    "odd frequencies": "pixtral",  # its second axis takes the frequencies that the first skips
    # Unusual defaults of head_dim, of the rotated fraction or of rope_parameters. Without transformers to fill them in,
    # a config.json must state them.
    "needs head_dim": """
        afmoe beam cohere2_moe cohere_asr_v2_decoder cosmos3_edge_text cwm deepseek_v4 dia_decoder dia_encoder
        diffusion_gemma_text dory embedding_gemma2_text ernie4_5 flint gemma gemma2 gemma3_text gemma3n_text gemma4_text
        gemma4_unified_text glm glm4 gpt_oss helium higgs_audio_v2 hrm_text hy_v3 internlm3 iquestcoder kolibri1
        kolibri1_1 laguna lara_mini lfm3 liquid_codec_decoder liquid_codec_encoder llama4_text mellum mimo_v2_flash
        minicpm5_moe minimax_m2 minimax_m3_vl_text ministral3 molmo2_text molmo3_text muse_glimmer_assistant
        muse_glimmer_text muse_spark_text neomme openai_privacy_filter paddleocr_vl_text param2moe pe_audio_encoder
        pe_audio_video_encoder pe_video_encoder qwen2_5_omni_talker qwen3 qwen3_5_moe_text qwen3_5_text qwen3_next
        qwen3_omni_moe_talker_code_predictor qwen3_vl_text qwen4_exp_text qwen4_moe_text qwen4_text sarvam_moe seed_oss
        solar_open step3p5 t5_gemma_module t5gemma2_decoder t5gemma2_text timesfm2_5 vaultgemma voxtral_realtime_encoder
        zaya""",
    "partial_rotary_factor, needs fraction": """
        bamba deepseek_v4 dots3_note_audio_encoder glm glm4 glm4_moe glm4v_moe_text glmasr_encoder gpt_neox
        mimo_v2_flash moonshine moonshine_streaming nemotron nemotron3_5_transcribe_asr_audio
        nemotron3_5_transcribe_word_timestamp neomme persimmon phi qwen3_5_moe_text qwen3_5_text qwen3_next
        recurrent_gemma stablelm""",
    "needs rope_parameters": """
        apertus apertus1p5_text cwm gpt_oss higgs_audio_v2 ministral3 mistral4 moonshine_streaming muse_spark_text
        nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp openai_privacy_filter pe_audio_encoder
        pe_audio_video_encoder pe_video_encoder""",
    # Learned frequencies, a rotation of other tensors than q and k, or positions that are not integers.
    "unsupported": """
        blt clvp_encoder dinov3_vit efficientloftr eomt_dinov3 gemma4_vision hunyuan_vl_text llama4_vision_model
        mistral_large4_text neucodec qwen2_5_omni_dit sapiens2 seamless_m4t vjepa2 wav2vec2-bert wav2vec2-conformer
        xcodec2""",
}
# The release of transformers that last changed a model's code, and the model's traits before it.
_EARLIER = {
    "cohere_compass_text": ((5, 21), "unsupported"),
    "gpt_neox_japanese": ((5, 18), "rotary_pct"),
    "hy_v4": ((5, 25), "latent"),
    "minimax_m2": ((5, 18), "partial_rotary_factor, needs head_dim"),
    "minimax_m3_vl_vision": ((5, 23), "unsupported"),
    "step3p5_vision": ((5, 23), "vision, never scaled, contiguous"),
}
# A model that is not listed is assumed to read each setting that its config has.
_UNLISTED = (
    "unlisted, rope_interleave, partial_rotary_factor, rotary_dim, alpha, short_mscale, rope_local_base_freq, "
    "no_rope_layers, mrope_section"
)

# Where the head size is neither head_dim nor hidden_size / num_attention_heads: the first setting divided by the rest.
HEAD_SIZES = {
    **dict.fromkeys(
        ("deepseek_ocr2_text", "dots3_note_audio_encoder", "unlimited_ocr_text"), "hidden_size num_attention_heads"
    ),
    **dict.fromkeys(
        ("edgetam_video", "sam2_video", "sam3_tracker_video"),
        "memory_attention_hidden_size memory_attention_downsample_rate memory_attention_num_attention_heads",
    ),
    "glm4_moe_lite": "qk_rope_head_dim",
    "jetmoe": "kv_channels",
    "qwen2_vl_vision": "embed_dim num_heads",
    "zamba2": "attention_head_dim",
}

# A setting, and the value that it must have. With another, the model has no RoPE, or not the one in its config.
SWITCHES = {
    "cohere2_moe": ("rope_scaling", False),
    "esm": ("position_embedding_type", "rotary"),
    "falcon": ("alibi", False),
    "granitemoehybrid": ("position_embedding_type", "rope"),
    "roformer": ("rotary_value", False),
    "zamba2": ("use_mem_rope", True),
}

# The position axis of a pair, given how many pairs each axis has.
AXES: dict[str, Callable[[int, Sequence[int]], int]] = {
    "contiguous": lambda pair, sizes: (pair >= sizes[0]) + (pair >= sizes[0] + sizes[1]),
    "interleaved": lambda pair, sizes: pair % 3 if pair < 3 * sizes[pair % 3] else 0,
    "time last": lambda pair, sizes: 1 + pair % 2 if pair < sizes[0] + sizes[1] else 0,
    "alternating": lambda pair, sizes: pair % 2,
    "columns first": lambda pair, sizes: int(pair < sizes[0]),
    "alternating columns first": lambda pair, sizes: 1 - pair % 2,
}


def traits_of(model_type: str | None) -> set[str]:
    names = {model_type, f"{model_type}_text"}  # older configs of composite models are flat
    listed = [traits for traits, models in _MODELS.items() if names.intersection(models.split())]
    version = getattr(sys.modules.get("transformers"), "__version__", None)
    if version and model_type in _EARLIER and tuple(map(int, version.split(".")[:2])) < _EARLIER[model_type][0]:
        listed = [_EARLIER[model_type][1]]
    return set(", ".join(listed or [_UNLISTED]).split(", "))
